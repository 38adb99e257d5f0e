"""Telling what a library starts once and keeps from what it leaks.

The two look alike until it happens again. So the first time that a library leaves things of a kind,
they are let pass, with whatever else the same call made. If it leaves more while some of those are
still there, that is a leak. A thing is a library's if its kind says so, or if an installed package
made it and holds it in a global.
"""

import os
import sys
from collections.abc import Hashable

from .._stack import Author, Stack, author
from .holders import globals_of, held_by
from .kind import Kind, Suspect, Thing

# For the whole process, so that a leak is seen to repeat from one `no_leaks` block to the next.
_kept: dict[tuple[str, Hashable], list[list[Thing]]] = {}


def first_kept(suspects: list[Suspect]) -> list[Suspect]:
    """Those of one account's suspects that a library is keeping for the first time."""
    held: dict[str, list[object]] = {}
    groups: dict[tuple[Kind, Hashable], list[Thing]] = {}
    for kind, thing in suspects:
        if not thing.is_final and (library := thing.library or _holder(kind, thing, held)):
            groups.setdefault((kind, library), []).append(thing)
    first = []
    for (kind, library), things in groups.items():
        earlier = _kept.get((kind.name, library), [])
        earlier = [each for each in earlier if any(map(kind.is_present, each))]
        if len(earlier) < things[0].passes:
            _kept[kind.name, library] = [*earlier, things]
            first += [(kind, thing) for thing in things]
    return with_companions(first, suspects)


def with_companions(chosen: list[Suspect], suspects: list[Suspect]) -> list[Suspect]:
    """Add what the same calls made, and the pipes and pollers that wake a native pool."""
    calls = {_call(thing.origin.stack) for kind, thing in chosen if kind.name != "memory"} - {()}
    has_pool = any(kind.name == "threads" and thing.birth is None for kind, thing in chosen)
    things = {thing for _, thing in chosen}

    def is_companion(kind: Kind, thing: Thing) -> bool:
        if thing.is_final or kind.name == "memory":
            return False
        is_plumbing = kind.name == "fds" and thing.birth is None and not os.path.isabs(thing.name)
        return (has_pool and is_plumbing) or _call(thing.origin.stack) in calls

    return [each for each in suspects if each[1] in things or is_companion(*each)]


def _call(stack: Stack) -> Stack:
    """The stack from the user's line outwards."""
    return stack[_users_frame(stack) :] or stack


def _users_frame(stack: Stack) -> int:
    users = (i for i, (code, _, _) in enumerate(stack) if author(code.co_filename) is Author.USER)
    return next(users, len(stack))


def _holder(kind: Kind, thing: Thing, held: dict[str, list[object]]) -> Hashable:
    """The installed function that the user called, if a module on the way from it holds this."""
    frames = thing.origin.stack[: _users_frame(thing.origin.stack)]
    for _, _, name in frames:
        if name not in held:
            module = sys.modules.get(name)
            held[name] = [] if module is None else list(held_by(globals_of(module)))
        if any(kind.stands_for(value, thing) for value in held[name]):
            return frames[-1][0]
    return None
