"""Progress on stderr: a bar that erases itself on a terminal, and else a line now and then."""

import os
import sys
import time
from typing import Self

_WIDTH = 20
_LONGEST_SILENCE = 10  # seconds between lines


def _is_live() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


class Progress:
    def __init__(self, label: str, total: int) -> None:
        self._label = label
        self._total = total
        self._done = 0
        self._began = self._spoke = time.monotonic()

    def __enter__(self) -> Self:
        if not _is_live():
            print(self._label, file=sys.stderr, flush=True)
        self.tick()
        return self

    def __exit__(self, *exc_info: object) -> None:
        _overwrite("")

    def advance(self) -> None:
        self._done += 1
        self.tick()

    def tick(self, doing: str = "") -> None:
        """Show that the step is still going on. Call it about once a second."""
        now = time.monotonic()
        count = f"{self._done}/{self._total}, " if self._total > 1 else ""
        state = f"{count}{now - self._began:.0f} s"
        bar = "#" * (_WIDTH * self._done // self._total)
        _overwrite(f"{doing or self._label:40.40} [{bar:.<{_WIDTH}}] {state}")
        if not _is_live() and now - self._spoke >= _LONGEST_SILENCE:
            self._spoke = now
            print(f"  {doing or 'still going'}: {state}", file=sys.stderr, flush=True)

    @staticmethod
    def make_room() -> None:
        """Set what follows apart from any lines that stay."""
        if not _is_live():
            print(file=sys.stderr, flush=True)


def _overwrite(line: str) -> None:
    if _is_live():
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
