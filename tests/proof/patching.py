"""Replacing parts of lifeguard for good, whichever of its modules has them."""

import math
import sys
from functools import partial
from types import SimpleNamespace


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
    for name in ("FIRST_PAUSE", "LONGEST_PAUSE", "_POLL"):
        spaces = [space for space in _namespaces() if name in space]
        assert spaces, f"lifeguard no longer has {name}"
        for space in spaces:
            space[name] = math.inf


def divert_threads(start):
    """Give `start` each task that is meant for the cache of threads, until the next fork."""
    from lifeguard._platform.threads import run_task, threads

    def run(task, then):
        run_task(task)
        if then is not None:
            then()

    threads._tasks = SimpleNamespace(append=lambda entry: start(partial(run, *entry)))
    threads._rouse = lambda: True


def forget_nodes():
    """Hide the nodes that exist now from every later shutdown and exit."""
    from lifeguard._gate import gate

    if remains := gate.nodes():
        nodes = getattr(gate.nodes, "of_all_ages", gate.nodes)
        newest = max(node.serial for node in remains)
        gate.nodes = lambda: [node for node in nodes() if node.serial > newest]
        gate.nodes.of_all_ages = nodes
