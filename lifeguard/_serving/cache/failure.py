"""A key whose load has failed. Room is made before a load, so each retry would evict sound entries.

For a pause that doubles with each failure, a retry therefore loads only into room that is free, and
otherwise gets the last error again. The error itself is not kept: its traceback gains the frames of
everyone who catches it, with all their variables.
"""

import copy
from contextlib import suppress
from time import monotonic

from ..._errors import BusyError
from .keys import printable
from .settings import Size

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0  # seconds
_LONGEST_TEXT = 500


class Failure:
    """Make it outside the lock, since an error's `str` and `copy` are the user's code."""

    def __init__(self, error: BaseException, size: Size | None) -> None:
        """`size` is what the load was charged, or None if it never began."""
        self.at, self.count, self._size = monotonic(), 1, size
        self.text = type(error).__name__
        with suppress(Exception):
            self.text = printable(f"{self.text}: {error}"[:_LONGEST_TEXT])
        self._error = _copy(error)

    def pause_left(self) -> float:
        if self._size is None:
            return 0.0
        pause: float = min(FIRST_PAUSE * 2 ** min(self.count - 1, 32), LONGEST_PAUSE)
        return max(0.0, self.at + pause - monotonic())

    def forbids_evicting(self, size: Size) -> bool:
        """Another size suggests another file."""
        return size == self._size and self.pause_left() > 0

    def again(self, label: str) -> BaseException:
        """A new error, for a retry that is refused."""
        why = (
            f"The load of {label} failed {monotonic() - self.at:.1f} s ago, so for another "
            f"{self.pause_left():.1f} s nothing is evicted to try it again."
        )
        error = None if self._error is None else _copy(self._error)
        if error is None:
            return BusyError(f"{why} It raised {self.text}")
        error.__notes__ = [*getattr(error, "__notes__", ()), why]
        return error


def _copy(error: BaseException) -> BaseException | None:
    """Without its traceback or cause. None if its class does not copy well."""
    with suppress(Exception):
        other = copy.copy(error)
        if isinstance(other, Exception) and other is not error and str(other) == str(error):
            return other
    return None
