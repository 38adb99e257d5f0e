"""Telling what a library makes once and keeps from what it leaks.

The two look alike until it happens again. So what a library holds on to is let pass, with whatever
else the same call made. If the same place in the library makes more while the first are still
there, that is a leak, unless the library's workers have been busy: then a pool is growing.
"""

import sys
from collections import defaultdict
from collections.abc import Hashable
from itertools import takewhile

from .._stack import Stack, is_installed, is_library
from .holders import Holdings, globals_of
from .kind import Suspect, Thing

_GROWTHS = 8  # of a pool; threads that leak may also keep waking
_AT_ONCE = 16  # things from one place, beyond which all but a pool's are a leak already

# These are for the whole process, so that a leak is seen to recur from one block to the next.
_occasions: defaultdict[Hashable, list[list[Thing]]] = defaultdict(list)  # by place
_workers: defaultdict[str, dict[Thing, object]] = defaultdict(dict)  # by library, with activity


def one_time(suspects: list[Suspect]) -> list[Suspect]:
    """Those of one account's suspects that a library seems to be keeping."""
    holdings: dict[str, Holdings] = {}
    libraries: defaultdict[str, list[Suspect]] = defaultdict(list)
    for kind, thing in suspects:
        if not thing.is_final and (library := _keeper((kind, thing), holdings)):
            libraries[library].append((kind, thing))
    kept = [each for library, own in libraries.items() for each in _first_time(library, own)]
    return with_companions(kept, suspects)


def _keeper(suspect: Suspect, holdings: dict[str, Holdings]) -> str:
    """The native library, the installed file, or the package that has the thing in a global."""
    thing = suspect[1]
    if thing.library:
        return thing.library
    frames = _library_frames(thing.origin.stack)
    if (frames or thing.birth is None) and is_installed(thing.name):
        return thing.name
    for _, _, name in frames:
        if name not in holdings:
            module = sys.modules.get(name)
            holdings[name] = Holdings([] if module is None else globals_of(module))
        if suspect in holdings[name]:
            return name.partition(".")[0]
    return ""


def _first_time(library: str, suspects: list[Suspect]) -> list[Suspect]:
    workers = _workers[library]
    activities = {thing: thing.activity() for thing in workers}
    is_in_use = any(now not in (None, workers[thing]) for thing, now in activities.items())
    new_workers = {thing: now for _, thing in suspects if (now := thing.activity()) is not None}

    places: defaultdict[Hashable, list[Suspect]] = defaultdict(list)
    for kind, thing in suspects:
        places[library, kind.name, _library_frames(thing.origin.stack)].append((kind, thing))
    kept = []
    for place, made in places.items():
        kind, first = made[0]
        earlier = [things for things in _occasions[place] if any(map(kind.is_present, things))]
        is_many = len(made) > _AT_ONCE and not new_workers
        if not is_many and len(earlier) < (_GROWTHS if is_in_use else first.passes):
            _occasions[place] = [*earlier, [thing for _, thing in made]]
            kept += made
    if kept:
        _workers[library] = {t: now for t, now in activities.items() if now} | new_workers
    return kept


def with_companions(chosen: list[Suspect], suspects: list[Suspect]) -> list[Suspect]:
    """Add what the same calls and their threads made, and what C code made for their pool."""
    things = {thing for _, thing in chosen}
    births = {thing.birth for thing in things}
    calls = {_call(thing.origin.stack) for thing in things if thing.birth} - {()}
    has_pool = any(kind.ends_by_itself or (t.birth and t.is_for_waking) for kind, t in chosen)

    def is_companion(thing: Thing) -> bool:
        if thing.birth is None:
            return has_pool and thing.is_for_waking
        call, parent = _call(thing.origin.stack), thing.birth.parent
        is_threads = parent is not None and (parent in births or parent.origin.settled)
        return not thing.is_final and (call in calls if call else is_threads)

    return [each for each in suspects if each[1] in things or is_companion(each[1])]


def _library_frames(stack: Stack) -> Stack:
    return tuple(takewhile(lambda frame: is_library(frame[0].co_filename, frame[2]), stack))


def _call(stack: Stack) -> Stack:
    """The frames from the line that called into libraries outwards."""
    return stack[len(_library_frames(stack)) :]
