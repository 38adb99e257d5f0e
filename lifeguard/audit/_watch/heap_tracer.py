"""Which line of the user's code made the heap grow, and whether through a library.

The allocator's statistics say how much is in use, but not whose it is. So a trace function reads
them at each of the user's lines, and as each call from there into a library begins and ends.
Tracing is slow, so it stops after a budget of events. It gives way to a debugger or to coverage.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .._stack import Author, Stack, author

_READINGS = 300
_CALLS = 3000


class Step(NamedTuple):
    size: int  # negative if memory was freed
    stack: Stack
    library: CodeType | None  # the function that was called, unless it handed the memory over


class HeapTracer:
    def __init__(self, in_use: Callable[[], int], smallest: int) -> None:
        self.steps: list[Step] = []
        self._in_use, self._smallest = in_use, smallest
        self._readings, self._calls = _READINGS, _CALLS
        self._level = 0
        self._line: Stack = ()  # the user's line that is running
        self._library: FrameType | None = None  # the call that it made
        self._trace = self._called  # one object, to compare with `sys.gettrace()`
        self._is_on = self._is_paused = False
        self._untraced: CodeType | None = None  # the library call in which the budget ran out

    def start(self, running: FrameType | None = None) -> None:
        """Trace this thread's calls from now on, and the lines of a frame that has begun."""
        self._level = self._in_use()
        if sys.gettrace() is not None or self._readings <= 0 or self._calls <= 0:
            return
        self._is_on = True
        if running is not None:
            running.f_trace, self._line = self._in_users_code, (_position(running),)
        sys.settrace(self._trace)

    def _stop(self) -> None:
        if self._is_on and sys.gettrace() is self._trace:
            sys.settrace(None)
            self._read()
        elif self._untraced is not None:
            self.steps.append(Step(self._in_use() - self._level, (), self._untraced))
        self._is_on = False

    def pause(self) -> None:
        self._is_paused = self._is_on
        self._stop()

    def resume(self) -> None:
        self._level = self._in_use()
        if self._is_paused:
            self._is_paused = False
            self.start()

    def end(self) -> None:
        self._stop()
        self._line, self._library, self._untraced = (), None, None

    def _called(self, frame: FrameType, event: str, value: object) -> Any:
        self._calls -= 1
        if self._calls <= 0:
            self._give_up()
        elif author(frame.f_code.co_filename) is Author.USER:
            return self._in_users_code
        elif self._library is None and self._line:
            self._read()
            self._library, frame.f_trace_lines = frame if self._is_on else None, False
            return self._in_library
        return None

    def _in_users_code(self, frame: FrameType, event: str, value: object) -> Any:
        if not self._is_on:
            return None
        if event == "line":
            self._read()
            self._line, self._library = (_position(frame),), None
        elif event == "return":
            self._read()
            caller = frame.f_back
            is_users = caller and author(caller.f_code.co_filename) is Author.USER
            self._line = (_position(caller),) if caller and is_users else ()
        return self._in_users_code

    def _in_library(self, frame: FrameType, event: str, value: object) -> Any:
        if event == "return" and frame is self._library:
            if self._is_on:
                self._read(value)
            self._library = None
        return self._in_library

    def _give_up(self) -> None:
        self._is_on = False
        sys.settrace(None)
        self._untraced = None if self._library is None else self._library.f_code
        self._line, self._library = (), None

    def _read(self, returned: object = None) -> None:
        level = self._in_use()
        size, self._level = level - self._level, level
        if abs(size) >= self._smallest and self._line:
            code = None if self._library is None else self._library.f_code
            if code is not None and (code.co_name == "__init__" or 2 * size_of(returned) > size):
                code = None
            self.steps.append(Step(size, self._stack(), code))
        self._readings -= 1
        if self._readings <= 0 and self._is_on:
            self._give_up()

    def _stack(self) -> Stack:
        library = self._library
        is_package = library and author(library.f_code.co_filename) is Author.PACKAGE
        return (_position(library), *self._line) if library and is_package else self._line


def _position(frame: FrameType) -> tuple[CodeType, int, str]:
    return frame.f_code, frame.f_lineno or 0, str(frame.f_globals.get("__name__"))


def size_of(value: Any) -> int:
    """The size of a buffer or a string, or else 0."""
    if type(value) is str:
        return sys.getsizeof(value)
    with suppress(Exception), memoryview(value) as view:
        return view.nbytes
    return 0
