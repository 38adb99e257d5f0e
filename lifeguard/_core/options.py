"""What a handle is given besides its value, and the checks on it.

Every check runs before anything changes, so bad input leaves the value with the caller.
"""

from __future__ import annotations

import ctypes
import math
import numbers
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from .background import spawn
from .lock import Lock

T = TypeVar("T")


class Place(ABC):
    """Where a destructor has to run. No method blocks."""

    @abstractmethod
    def is_here(self) -> bool: ...

    @abstractmethod
    def post(self, chore: Callable[[], object]) -> None: ...

    def is_stuck(self) -> bool:
        """Whether a posted chore has to wait for a user's call."""
        return False

    def waits_for_this_thread(self) -> bool:
        """Whether a posted chore cannot end while this thread waits for it."""
        return False


class Background(Place):
    """Any thread for which `suits()` is true; from the others, a new thread."""

    def __init__(self, suits: Callable[[], bool]) -> None:
        self._suits = suits

    def is_here(self) -> bool:
        return self._suits()

    def post(self, chore: Callable[[], object]) -> None:
        if not spawn(chore):
            chore()


def _off_loop() -> bool:
    running_loop = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return running_loop is None or running_loop() is None


OFF_LOOP = Background(_off_loop)


class StatusFunctions:
    """What the core needs of a StatusKind."""

    _create: Callable[[], Any]
    _destroy: Callable[[Any], object]
    _check: Callable[[Any], object]
    _functions: list[object]  # the three as they were given


@dataclass(slots=True)
class Status:
    """The status that belongs to one destructor."""

    kind: StatusFunctions
    value: Any
    freed: bool = False


@dataclass(frozen=True, slots=True)
class Options:
    cancel: Callable[[Any], object] | None = None
    status: Status | None = None
    lock: Lock | None = None
    place: Place | None = None
    reuse: bool = False  # after_fork
    leak: bool = False  # at_exit
    warn: bool = True
    on_use: Callable[[], object] | None = None  # called by each thread that takes or enters a lease


PLAIN = Options()

_RUNS_LATER = 0x20 | 0x80 | 0x200  # the code flags of generators, coroutines and both in one
_POINTERS = (ctypes._Pointer, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p)


def own_value(value: T) -> T:
    """Refuse a null value, and copy a ctypes pointer, whose storage the caller may reuse."""
    if isinstance(value, _POINTERS):
        copy: Any = type(value).from_buffer_copy(value)
        if any(bytes(copy)):
            targets: Any = value._objects  # what ctypes keeps alive for the original
            copy._lifeguard_targets = dict(targets) if isinstance(targets, dict) else targets
            return copy  # type: ignore[no-any-return]
    elif value is not None and (not _is_pointer(value) or value):
        return value
    raise ValueError("a handle cannot hold None or a NULL pointer; did the C call fail?")


def _is_pointer(value: object) -> bool:
    if type(value).__module__ == "_cffi_backend":
        backend = sys.modules["_cffi_backend"]
        is_data = isinstance(value, backend.FFI.CData)
        return is_data and backend.typeof(value).kind in ("pointer", "function")
    return isinstance(value, ctypes._CFuncPtr)  # type: ignore[attr-defined]


def runs_later(function: object) -> bool:
    """Whether this is a generator or async function, whose call returns before its body runs."""
    return bool(getattr(getattr(function, "__code__", None), "co_flags", 0) & _RUNS_LATER)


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
