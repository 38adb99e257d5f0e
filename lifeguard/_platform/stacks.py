"""Looking at the stacks of other threads without crashing.

CPython 3.11 can start a collector pass while it makes a frame object, and any Python code in that
pass lets other threads run. In `sys._current_frames` that freezes the process if a thread starts or
ends. In `f_back` it crashes if the frame has returned meanwhile. So both run with the collector
off. With no GIL, nothing holds a running thread's callers still, so they are not followed at all.
"""

import gc
import operator
import sys
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, TypeVar

from . import stdlib
from .interrupts import always

T = TypeVar("T")


def _without_collector(builtin: Callable[[], T]) -> T:
    if sys.version_info >= (3, 12):  # which collects only between instructions
        return builtin()
    results: list[Any] = []
    # One call into C, so that no other thread can turn the collector back on in between.
    steps = map(operator.call, [gc.isenabled, gc.disable, builtin])
    always(lambda: results.extend(steps), lambda: gc.enable() if results[:1] == [True] else None)
    result: T = results.pop()
    return result


def current_frames() -> dict[int, FrameType]:
    return _without_collector(stdlib.current_frames)


def format_stack(frame: FrameType | None, limit: int) -> str:
    """The innermost frames of a thread that may be running."""
    has_gil = stdlib.has_gil()
    lines: list[tuple[str, int, str, None]] = []
    while frame is not None and len(lines) < limit:
        lines.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name, None))
        frame = _without_collector(partial(getattr, frame, "f_back")) if has_gil else None
    return "".join(traceback.format_list(lines[::-1])).rstrip()
