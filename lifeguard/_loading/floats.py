"""Treating denormal numbers as zero, which is a mode of each thread's processor state.

A library sets it on the thread that loads a model, and expects the runs to be made there. Here
loads and runs are on several threads, so the mode is carried over. Only the library knows which
bits mean it, so C's whole floating-point environment is copied.
"""

import ctypes
import functools
import math
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from lifeguard._platform.interrupts import always

T = TypeVar("T")

_ENVIRONMENT_SIZE = 256  # bytes; more than any system's fenv_t
_DENORMAL = math.ulp(0.0)

_flushing: bytes | None = None  # the environment of a load that turned the mode on


@functools.cache
def _libm() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def is_flushing() -> bool:
    return _DENORMAL + _DENORMAL == 0


def _get() -> bytes:
    environment = ctypes.create_string_buffer(_ENVIRONMENT_SIZE)
    _libm().fegetenv(environment)
    return environment.raw


def take_on(environment: bytes) -> None:
    _libm().fesetenv(environment)


def changed_since(was_flushing: bool) -> bytes | None:
    """This thread's environment, if a load has changed the mode."""
    global _flushing
    if is_flushing() == was_flushing:
        return None
    environment = _get()
    if not was_flushing:
        _flushing = environment
    return environment


def call_flushing(function: Callable[[Any], T], argument: Any) -> T:
    """Make one call in the mode, if a load has shown how, and leave this thread as it was."""
    flushing = _flushing
    if flushing is None or is_flushing():
        return function(argument)

    def call() -> T:
        take_on(flushing)
        return function(argument)

    return always(call, functools.partial(take_on, _get()))
