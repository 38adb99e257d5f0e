"""The interface of `_backstop.c`, which ends the process when a signal's time is up.

`backstop` is None where that extension is missing: off Linux, or with no compiler.
"""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import NoReturn, Protocol


class Backstop(Protocol):
    def guard(self, number: int, main_thread: int, /) -> None:
        """Put the C handler in front of Python's. Any thread may. `signal.signal` undoes it."""

    def set_patience(self, seconds: float, /) -> None:
        """How long the process may live after the first signal."""

    def waited(self) -> float | None:
        """The seconds since the first signal, if one has come."""

    def hush(self) -> None:
        """Stop reminding Python of the signal. The process still dies when the time is up."""

    def remind(self) -> None:
        """Undo `hush`."""

    def call_off(self) -> None:
        """Let the process live, if a signal has come."""

    def end_process(self, number: int, /) -> NoReturn:
        """Die by this signal now. Any thread may."""

    def call_on_main(self, function: Callable[[], object], /) -> None:
        """Have the main thread call this when it next runs Python code."""


_NAME = f"{__package__}._backstop"
backstop: Backstop | None = import_module(_NAME) if find_spec(_NAME) else None
