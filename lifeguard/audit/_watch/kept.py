"""Telling what a library starts once and keeps from what it leaks.

The two look alike until it happens again. So the first time that a library leaves things of a kind,
they are let pass, with whatever else the same call made. If it leaves more while some of those are
still there, that is a leak, unless it has been using them: then they are a pool, which is growing.
"""

import os
import sys
from collections.abc import Hashable

from .._stack import Author, Stack, author
from .holders import globals_of, held_by
from .kind import Kind, Suspect, Thing

_GROWTHS = 8  # of a pool; threads that leak may also keep waking

# What was let pass each time, with its activity then. It is for the whole process, so that a leak
# is seen to repeat from one `no_leaks` block to the next.
_kept: dict[tuple[str, Hashable], list[dict[Thing, object]]] = {}


def first_kept(suspects: list[Suspect]) -> list[Suspect]:
    """Those of one account's suspects that a library seems to be keeping."""
    held: dict[str, list[object]] = {}
    groups: dict[tuple[Kind, Hashable], list[Thing]] = {}
    for kind, thing in suspects:
        if not thing.is_final and (library := thing.library or _library(kind, thing, held)):
            groups.setdefault((kind, library), []).append(thing)
    first = []
    for (kind, library), things in groups.items():
        times = [t for t in _kept.get((kind.name, library), ()) if any(map(kind.is_present, t))]
        is_in_use = any(kind.activity(old) != then for t in times for old, then in t.items())
        if len(times) < (_GROWTHS if is_in_use else things[0].passes):
            _kept[kind.name, library] = [
                {t: kind.activity(t) for t in ts} for ts in (*times, things)
            ]
            first += [(kind, thing) for thing in things]
    return with_companions(first, suspects)


def with_companions(chosen: list[Suspect], suspects: list[Suspect]) -> list[Suspect]:
    """Add what the same calls and their threads made, and the pipes that wake a native pool."""
    things = {thing for _, thing in chosen}
    births = {thing.birth for thing in things}
    calls = {_split(thing.origin.stack)[1] for thing in things if thing.birth} - {()}
    has_pool = any(kind.name == "threads" and thing.birth is None for kind, thing in chosen)

    def is_companion(kind: Kind, thing: Thing) -> bool:
        if thing.birth is None:
            return has_pool and kind.name == "fds" and not os.path.isabs(thing.name)
        call, parent = _split(thing.origin.stack)[1], thing.birth.parent
        is_threads = parent is not None and (parent in births or parent.origin.settled)
        return not thing.is_final and (call in calls if call else is_threads)

    return [each for each in suspects if each[1] in things or is_companion(*each)]


def _library(kind: Kind, thing: Thing, held: dict[str, list[object]]) -> Hashable:
    """A package's own file, or the installed function that stored the thing in a global."""
    frames = _split(thing.origin.stack)[0]
    if (frames or thing.birth is None) and author(thing.name) is Author.PACKAGE:
        return thing.name if os.path.isfile(thing.name) else None
    for _, _, name in frames:
        if name not in held:
            module = sys.modules.get(name)
            held[name] = [] if module is None else list(held_by(globals_of(module)))
        if any(kind.stands_for(value, thing) for value in held[name]):
            return frames[-1][0]
    return None


def _split(stack: Stack) -> tuple[Stack, Stack]:
    """The frames of installed packages, and those from the user's line outwards."""
    users = (i for i, (code, _, _) in enumerate(stack) if author(code.co_filename) is Author.USER)
    index = next(users, len(stack))
    return stack[:index], stack[index:]
