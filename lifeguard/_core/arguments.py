"""Checks on what users pass. Each runs before anything changes, so bad input loses nothing."""

import math
import numbers
from functools import partial
from types import BuiltinFunctionType, FunctionType

RUNS_LATER = 0x20 | 0x80 | 0x200  # the code flags of generators, coroutines and both in one


def runs_later(function: object) -> bool:
    """Whether this is a generator or async function, whose call returns before its body runs."""
    if type(function) is BuiltinFunctionType:
        return False
    while isinstance(function, partial):
        function = function.func
    code = getattr(function, "__code__", None)
    if code is None:
        call = type(function).__call__
        code = call.__code__ if type(call) is FunctionType else None
    return bool(getattr(code, "co_flags", 0) & RUNS_LATER)


def check_function(parameter: str, given: object, expected: str = "callable or None") -> None:
    if not callable(given):
        raise wrong_type(parameter, expected, given)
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
    number = as_float(given)
    if not number >= 0:
        raise ValueError(f"{parameter} must be zero or more, not {number:g}")
    return number


def as_float(number: numbers.Real) -> float:
    """An integer or a fraction that is too large for a float is as good as infinite."""
    try:
        return float(number)
    except OverflowError:
        return -math.inf if number < 0 else math.inf
