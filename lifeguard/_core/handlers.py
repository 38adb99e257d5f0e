"""What the handlers of `sigterm.py` and `signals.py` share.

Each has to act just after some function of Python's or the program's has returned. It leaves an
object in that function's frame, which is freed as the function returns.
"""

from _thread import interrupt_main
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import starmap
from traceback import walk_stack
from types import FrameType
from weakref import ref

from .._platform.backstop import backstop
from .._platform.stdlib import get_frame, get_python_handler, main_thread_ident
from .collector import as_collector
from .process import process

# From their first line to their last. `_dropped` is how the twin learns of a dropped handle, and
# `_on_ignored` is the unraisable hook of `signals.py`.
_FINALIZERS = "__del__", "_dropped", "_on_ignored", as_collector.__name__
_LOCAL = "_lifeguard"


class Handler:
    """A signal handler of ours. A program may replace it, and put it back later."""

    def __init__(self, act: Callable[[int], None]) -> None:
        self._act = act

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._act(number)

    def __int__(self) -> int:
        """`signal.signal` tries this on a handler, and then removes the backstop."""
        with suppress(KeyError, ValueError):  # some other caller
            variables = get_frame(2).f_locals
            variables[_LOCAL] = _WhenFreed(partial(self.guard, int(variables["signalnum"])))
        raise TypeError("a handler is no number")

    def __repr__(self) -> str:
        return "<lifeguard's signal handler>"

    def guard(self, number: int) -> None:
        """Put the backstop in front of a signal that has just been given this handler."""
        if backstop is not None and get_python_handler(number) is self:
            backstop.guard(number, main_thread_ident())


class _WhenFreed:
    def __init__(self, act: Callable[[], None]) -> None:
        self._act = act

    def __del__(self) -> None:
        if not process.halted:
            self._act()


class _Token:
    """Something to refer to weakly."""


_repeats: dict[int, ref[_Token]] = {}  # by signal


def repeat_after_finalizer(number: int) -> bool:
    """If a handler has interrupted a finalizer, have it called again once that has returned.

    A timer alone would not do, as a loop that drops handles is nearly always in a finalizer.
    """
    frames = [frame for frame, _ in walk_stack(get_frame(1)) if frame.f_code.co_name in _FINALIZERS]
    if frames:
        token = frames[-1].f_locals.setdefault(_LOCAL, _Token())
        # This is `interrupt_main(number)` with no Python code, in which the handler would run.
        _repeats[number] = ref(token, partial(next, starmap(interrupt_main, [(number,)])))
    return bool(frames)


def forget_repeat(number: int) -> None:
    """A traceback may keep the finalizer's frame for longer than it runs."""
    _repeats.pop(number, None)
