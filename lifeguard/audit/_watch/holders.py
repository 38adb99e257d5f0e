"""Walking from some objects to those that they hold."""

from __future__ import annotations

import gc
import logging
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType

from .kind import Kind, Suspect

_DEEPEST = 12
_MOST = 50_000
_LEAVES = frozenset({str, bytes, int, float, bool, type(None)})
# Everything in the process can be reached through these.
_HUBS = (ModuleType, type, CodeType, FrameType, logging.Logger)
_RUNNERS = ("_pytest.", "pluggy.", "lifeguard.audit.")


class Holdings:
    """The suspects that can be closed through what some objects hold."""

    def __init__(self, roots: list[object], deepest: int = _DEEPEST) -> None:
        self._roots, self._deepest = roots, deepest
        self._tokens: dict[Kind, set[object]] = {}

    def __contains__(self, suspect: Suspect) -> bool:
        kind, thing = suspect
        if thing.token is None:
            return False
        if kind not in self._tokens:
            held = held_by(self._roots, self._deepest, kind.hubs())
            self._tokens[kind] = set(map(kind.token_of, held))
        return thing.token in self._tokens[kind]


def held_by(
    roots: Iterable[object], deepest: int = _DEEPEST, hubs: tuple[type, ...] = ()
) -> Iterator[object]:
    """The roots and what they hold, nearest first. It runs none of their code."""
    hubs = (*_HUBS, *hubs)
    seen: dict[int, object] = {}  # holds them too, so that no id is reused
    level = list(roots)
    for _ in range(deepest):
        following: list[object] = []
        for value in level[: 4 * _MOST]:
            cls = type(value)
            if cls in _LEAVES:
                yield value
                continue
            if id(value) in seen or issubclass(cls, hubs):
                continue
            if len(seen) == _MOST:
                return
            seen[id(value)] = value
            if type(value) is FunctionType:  # not its globals
                following += value.__closure__ or ()
            elif not str(cls.__module__).startswith(_RUNNERS):
                yield value
                following += gc.get_referents(value)
        level = following


def globals_of(module: ModuleType) -> list[object]:
    """A module's variables, and those of the classes that it defines."""
    values = list(vars(module).values())
    classes = [v for v in values if issubclass(type(v), type) and v.__module__ == module.__name__]
    return values + [value for cls in classes for value in list(vars(cls).values())]
