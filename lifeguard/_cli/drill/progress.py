"""Progress on stderr: a bar that erases itself on a terminal, and else a line for each step."""

import os
import sys
from typing import Self

_WIDTH = 20


def _is_live() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


class Progress:
    def __init__(self, label: str, total: int, *, quiet_unless_live: bool = False) -> None:
        self._label = label
        self._total = total
        self._done = 0
        self._quiet = quiet_unless_live

    def __enter__(self) -> Self:
        if not (_is_live() or self._quiet):
            print(self._label, file=sys.stderr, flush=True)
        self._draw()
        return self

    def __exit__(self, *exc_info: object) -> None:
        _overwrite("")

    def advance(self) -> None:
        self._done += 1
        self._draw()

    def _draw(self) -> None:
        bar = "#" * (_WIDTH * self._done // self._total)
        _overwrite(f"{self._label:40} [{bar:.<{_WIDTH}}] {self._done}/{self._total}")

    @staticmethod
    def make_room() -> None:
        """Set what follows apart from any lines that stay."""
        if not _is_live():
            print(file=sys.stderr, flush=True)


def _overwrite(line: str) -> None:
    if _is_live():
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
