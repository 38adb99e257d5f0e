"""Holding Ctrl-C back while a destructor runs on the main thread. A second one gets through."""

import signal
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

from ..._platform.interrupts import always
from ..._platform.stdlib import get_c_handler, set_c_handler

T = TypeVar("T")


def holding_ctrl_c(function: Callable[[], T]) -> T:
    earlier = signal.getsignal(signal.SIGINT)
    if not callable(earlier) or getattr(earlier, "__module__", None) == __name__:
        return function()
    held: list[int] = []
    c_handler = get_c_handler(signal.SIGINT)  # a library may have chained its own to Python's

    def hold(number: int, frame: FrameType | None) -> None:
        if held:
            held.clear()
            earlier(number, frame)
        else:
            held.append(number)

    def run() -> T:
        try:
            signal.signal(signal.SIGINT, hold)
            set_c_handler(signal.SIGINT, c_handler)
        except ValueError:  # this is not the main thread
            pass
        return function()

    def restore() -> None:
        if signal.getsignal(signal.SIGINT) is hold:
            signal.signal(signal.SIGINT, earlier)
            set_c_handler(signal.SIGINT, c_handler)
        if held:
            earlier(held.pop(), None)

    return always(run, restore)
