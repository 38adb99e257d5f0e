"""A cache's arguments, and the checks on them and on what its functions return."""

import numbers
from collections.abc import Callable
from fractions import Fraction
from math import inf
from typing import Any, TypeAlias

from ..._core.arguments import as_float, check_function, seconds, wrong_type

Size: TypeAlias = int | Fraction  # exact, so that no sum is ever a rounding error short of room


class Settings:
    def __init__(
        self,
        load: Callable[[Any], object],
        budget: float,
        size: Callable[[Any], float] | None,
        measure: Callable[[Any], float] | None,
        idle: float | Callable[[Any], float | None] | None,
    ) -> None:
        if not callable(load):
            raise wrong_type("load", "callable", load)
        check_function("load", load)
        if size is not None:
            check_function("size", size)
        if measure is not None:
            check_function("measure", measure)
        if callable(idle):
            check_function("idle", idle)
        self.load, self._size, self._measure = load, size, measure
        self.measures = measure is not None
        self.budget: Size | float = inf if _is_endless(budget) else _exact(budget, "budget")
        self._idle = idle if callable(idle) else seconds(idle, "idle")
        self.has_functions = size is not None or callable(idle)

    def size(self, key: object, label: str) -> Size:
        return 1 if self._size is None else _exact(self._size(key), f"size({label})")

    def measure(self, value: object, label: str) -> Size:
        return 0 if self._measure is None else _exact(self._measure(value), f"measure of {label}")

    def idle(self, key: object, label: str) -> float:
        return seconds(self._idle(key), f"idle({label})") if callable(self._idle) else self._idle


def plain(size: Size | float) -> float:
    return size if isinstance(size, int) else as_float(size)  # type: ignore[arg-type]


def _is_endless(given: object) -> bool:
    return isinstance(given, numbers.Real) and as_float(given) == inf


def _exact(given: object, subject: str) -> Size:
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise wrong_type(subject, "a number", given)
    number = as_float(given)
    if not 0 <= number < inf:
        raise ValueError(f"{subject} must be zero or more, and finite, not {number:g}")
    # Through its text, so that ten sizes of 0.1 fit a budget of 1.
    return int(given) if isinstance(given, numbers.Integral) else Fraction(str(given))
