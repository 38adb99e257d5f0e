"""Which line of the user's code made the heap grow, and whether through a library.

The allocator's statistics say how much is in use, but not whose it is. So a trace function reads
them at each of the user's lines, and as each call from there into a library begins and ends.
Tracing is slow, so it stops after a budget of events. It gives way to a debugger or to coverage.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .._stack import USER, Author, Stack, author, author_of

_READINGS = 100
_CALLS = 1000
_LOOP = 3  # steps in a row at one site, after which the rest is taken to be more of the same


class Site(NamedTuple):
    stack: Stack
    library: CodeType | None  # the function that the user's line called


class Step(NamedTuple):
    size: int  # negative if memory was freed
    at: Site
    holder: Callable[[], object] | None = None  # a weak reference to what the call made

    @property
    def site(self) -> Site:
        """Memory is the caller's while the object that it got is alive."""
        is_handed_over = self.holder is not None and self.holder() is not None
        return Site(self.at.stack, None) if is_handed_over else self.at


class HeapTracer:
    """Traces one stretch of code on one thread, adding to `steps`."""

    def __init__(
        self, steps: list[Step], in_use: Callable[[], int], smallest: int, frame: FrameType | None
    ) -> None:
        """`frame` is one that has already begun, and whose lines are to be traced too."""
        self._steps, self._in_use, self._smallest = steps, in_use, smallest
        self._readings, self._calls = _READINGS, _CALLS
        self._level = 0
        self._line: Stack = ()  # the user's line that is running
        self._library: FrameType | None = None  # the call that it made
        self._outer: list[tuple[Stack, FrameType | None]] = []  # the same, for each caller
        self._rest: Site | None = None  # what to charge for growth once the budget is spent
        self._trace = self._called  # one object, to compare with `sys.gettrace()`
        self._is_over = sys.gettrace() is not None
        if frame is not None and _is_users(frame) and not self._is_over:
            frame.f_trace, self._line = self._in_users_code, (_position(frame),)

    def resume(self, level: int) -> None:
        self._level = level
        if not self._is_over and sys.gettrace() is None:
            sys.settrace(self._trace)

    def pause(self, level: int) -> None:
        if sys.gettrace() is self._trace:
            sys.settrace(None)
            self._step(level)
        elif self._rest is not None:
            self._steps.append(Step(level - self._level, self._rest))

    def end(self, level: int) -> None:
        self.pause(level)
        self._is_over, self._library, self._outer = True, None, []

    def _called(self, frame: FrameType, event: str, value: object) -> Any:
        self._calls -= 1
        if self._is_over or self._calls <= 0:
            self._give_up()
        elif author(frame.f_code.co_filename) is USER and _is_users(frame):  # cheapest first
            self._outer.append((self._line, self._library))
            return self._in_users_code
        elif self._library is None and self._line and self._read():
            self._library, frame.f_trace_lines = frame, False
            return self._in_library
        return None

    def _in_users_code(self, frame: FrameType, event: str, value: object) -> Any:
        if event == "line" and self._read():
            self._line, self._library = (_position(frame),), None
        elif event == "return" and self._read():
            self._line, self._library = self._outer.pop() if self._outer else ((), None)
        return self._in_users_code

    def _in_library(self, frame: FrameType, event: str, value: object) -> Any:
        if event == "return" and frame is self._library:
            self._read(value)
            self._library = None
        return self._in_library

    def _read(self, returned: object = None) -> bool:
        """Charge the growth since the last reading. Returns whether tracing goes on."""
        if not self._is_over:
            self._step(self._in_use(), returned)
            self._readings -= 1
            if self._readings <= 0:
                self._give_up()
        return not self._is_over

    def _step(self, level: int, returned: object = None) -> None:
        size, self._level = level - self._level, level
        if abs(size) < self._smallest or not self._line:
            return
        if (library := self._library) is None:
            self._steps.append(Step(size, Site(self._line, None)))
            return
        code = library.f_code
        inner = (_position(library),) if author(code.co_filename) is Author.PACKAGE else ()
        made = returned if 2 * size_of(returned) > size else None
        if code.co_name == "__init__" and code.co_argcount:
            made = library.f_locals.get(code.co_varnames[0])
        self._steps.append(Step(size, Site((*inner, *self._line), code), _reference(made)))

    def _give_up(self) -> None:
        if sys.gettrace() is self._trace:
            sys.settrace(None)
        if self._is_over:
            return
        latest = [step.site for step in self._steps[-_LOOP:] if step.size > 0]
        if len(latest) == _LOOP and len(set(latest)) == 1:
            self._rest = latest[0]
        elif self._library is not None and self._calls <= 0:  # a long call, or what follows it
            self._rest = Site((), self._library.f_code)
        self._is_over, self._library, self._outer = True, None, []


def _reference(value: object) -> Callable[[], object] | None:
    try:
        return None if value is None else weakref.ref(value)
    except TypeError:  # there is no telling when it goes
        return lambda: True


def _is_users(frame: FrameType) -> bool:
    return author_of(frame) is USER


def _position(frame: FrameType) -> tuple[CodeType, int, str]:
    return frame.f_code, frame.f_lineno or 0, str(frame.f_globals.get("__name__"))


def size_of(value: Any) -> int:
    """The size of a buffer or a string, or else 0."""
    if type(value) is str:
        return sys.getsizeof(value)
    with suppress(Exception), memoryview(value) as view:
        return view.nbytes
    return 0
