"""Replacing parts of lifeguard for good, whichever of its modules has them."""

import math
import sys


def _namespaces():
    return [vars(m) for name, m in list(sys.modules.items()) if name.startswith("lifeguard.")]


def replace(old, new):
    """Rebind an object wherever lifeguard has imported it."""
    found = [(space, key) for space in _namespaces() for key in space if space[key] is old]
    assert found, f"lifeguard no longer uses {old}"
    for space, key in found:
        space[key] = new


def find(name):
    """The one object that lifeguard's core knows by this name."""
    spaces = [space for space in _namespaces() if space["__name__"].startswith("lifeguard._core.")]
    [found] = {id(space[name]): space[name] for space in spaces if name in space}.values()
    return found


def never_look_again():
    """A sleeper normally looks again by itself, which would hide a lost wake-up."""
    for name in ("FIRST_PAUSE", "LONGEST_PAUSE"):
        [space] = [space for space in _namespaces() if name in space]
        space[name] = math.inf


def hold_back_threads():
    """Keep the work that lifeguard gives to new threads. Returns a function that does it."""
    queue = []

    def catch_up():
        while queue:
            queue.pop(0)()

    replace(find("spawn"), lambda work, name=None: queue.append(work) or True)
    return catch_up
