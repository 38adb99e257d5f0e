"""Timing two things side by side, and the row that reports it."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One figure. `must` and `aim`, where there are any, are upper bounds, or lower `at_least`."""

    measure: str
    against: str
    value: float
    must: float | None = None
    aim: float | None = None
    unit: str = "x"
    detail: str = ""
    at_least: bool = False

    @property
    def verdict(self) -> str:
        if self.must is None:
            return ""
        sign = -1 if self.at_least else 1
        if sign * self.value > sign * self.must:
            return "MISSED"
        return (
            "met" if self.aim is None or sign * self.value <= sign * self.aim else "met; aim missed"
        )


def ratio(
    ours: Callable[[], float], theirs: Callable[[], float], rounds: int = 31
) -> tuple[float, str]:
    """Compare two functions that each return the seconds that one operation took.

    They take turns, in alternating order, so that both meet the same machine. Returns the median of
    the rounds' ratios, and the median times as text for `Row.detail`.
    """
    ours(), theirs()
    pairs = []
    for turn in range(rounds):
        if turn % 2:
            pairs.append((ours(), theirs()))
        else:
            theirs_took = theirs()
            pairs.append((ours(), theirs_took))
    times = (duration(statistics.median(side)) for side in zip(*pairs, strict=True))
    return statistics.median(a / b for a, b in pairs), " against ".join(times)


def duration(seconds: float) -> str:
    for unit, size in [("s", 1.0), ("ms", 1e-3), ("us", 1e-6)]:
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns"
