"""What a handle is given besides its value, and the checks on it.

Every check runs before anything changes, so bad input leaves the value with the caller.
"""

from __future__ import annotations

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._gate.holder import on_event_loop
from .._platform.threads import spawn


class Dispatcher(ABC):
    """Takes a destructor to a thread on which it may run. No method blocks."""

    @abstractmethod
    def is_here(self) -> bool: ...

    @abstractmethod
    def post(self, work: Callable[[], object]) -> bool:
        """False if there is no such thread to be had, so that here will have to do."""

    def is_stuck(self) -> bool:
        """Whether posted work has to wait for a user's call."""
        return False

    def waits_for_this_thread(self) -> bool:
        """Whether posted work cannot end while this thread waits for it."""
        return False


class Background(Dispatcher):
    """Any thread for which `suits()` is true; from the others, a new thread."""

    def __init__(self, suits: Callable[[], bool]) -> None:
        self._suits = suits

    def is_here(self) -> bool:
        return self._suits()

    def post(self, work: Callable[[], object]) -> bool:
        return spawn(work)


OFF_LOOP = Background(lambda: not on_event_loop())


class StatusFunctions:
    """What the core needs of a StatusKind."""

    _create: Callable[[], Any]
    _destroy: Callable[[Any], object]
    _check: Callable[[Any], object]
    _functions: list[object]  # the three as they were given


@dataclass(frozen=True, slots=True)
class Options:
    cancel: Callable[[Any], object] | None = None
    free_status: Callable[[Any], object] | None = None  # runs instead of a skipped destructor
    dispatcher: Dispatcher | None = None
    leak: bool = False  # at_exit
    warn: bool = True
    is_whole: bool = False  # dropping it closes what it owns, which nobody else could
    on_use: Callable[[], object] | None = None  # called by each holder of a tracked node


PLAIN = Options()
QUIET = Options(warn=False)

RUNS_LATER = 0x20 | 0x80 | 0x200  # the code flags of generators, coroutines and both in one


def runs_later(function: object) -> bool:
    """Whether this is a generator or async function, whose call returns before its body runs."""
    return bool(getattr(getattr(function, "__code__", None), "co_flags", 0) & RUNS_LATER)


def check_function(parameter: str, given: object) -> None:
    if not callable(given):
        raise wrong_type(parameter, "callable or None", given)
    if runs_later(given):
        raise TypeError(f"{parameter} cannot be a generator or async function: it would never run")


def wrong_type(parameter: str, expected: str, given: object) -> TypeError:
    return TypeError(f"{parameter} must be {expected}, not {type(given).__name__}")


def choose(parameter: str, given: object, usual: str, other: str) -> bool:
    """Whether a two-way option was set to `other`."""
    if not isinstance(given, str) or given not in (usual, other):
        raise ValueError(f"{parameter} must be {usual!r} or {other!r}, not {given!r}")
    return given == other


def seconds(timeout: float | None, parameter: str = "timeout") -> float:
    """Check a timeout, and turn None into infinity."""
    given: object = timeout
    if given is None:
        return math.inf
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise wrong_type(parameter, "a number of seconds or None", given)
    if not float(given) >= 0:
        raise ValueError(f"{parameter} must be zero or more, not {given!r}")
    return float(given)
