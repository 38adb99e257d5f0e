"""Clean-up that Ctrl-C or a full stack cannot skip.

Ctrl-C can land on the first line of a `finally` block, which then never runs. Masking the signal
costs system calls and does not cover other asynchronous exceptions. So clean-up is written to be
repeatable, and is run again if it is cut short. That repairs any one interrupt. A second one,
inside the repair, can leave work for a later close or the exit.

A RecursionError would strike the repeat too, so work that needs clean-up makes sure of its stack
before it begins.
"""

from collections.abc import Callable
from typing import TypeVar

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


def require_stack(frames: int = 60) -> None:
    """Raise RecursionError now, and not halfway through."""
    if frames:
        require_stack(frames - 1)
