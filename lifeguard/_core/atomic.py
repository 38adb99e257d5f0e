"""Two idioms that stand in for locks.

Ctrl-C can land between any two lines, including the first line of a `finally` block, which then
never runs. Masking the signal costs system calls and does not cover other asynchronous exceptions.
So clean-up here is written to be repeatable, and is run again if it is cut short. That repairs any
one interrupt. A second one, landing inside the repair, can leave work for a later close or the
exit, but never makes a destructor run early or twice.
"""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def always(body: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """Like try/finally, but an interrupt cannot skip `cleanup`, which may run twice."""
    try:
        try:
            return body()
        finally:
            cleanup()
    except BaseException:
        cleanup()
        raise


def vote(ballot: list[Any], choice: object) -> Any:
    """Return the first choice that any thread made on a ballot, which starts with one item."""
    if len(ballot) == 1:
        ballot.append(choice)
    return ballot[1]
