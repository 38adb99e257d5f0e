"""The one repeater of cancel hooks.

On many libraries, an interrupt that comes before the native code has begun is lost. So a hook is
called again and again, after a pause that doubles, for as long as its call lasts.
"""

from time import monotonic

from .._platform.interrupts import always
from .._platform.timer import timer

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05  # seconds


class Repeater:
    _pause = _FIRST_PAUSE

    def attempt(self) -> None:
        raise NotImplementedError

    def is_wanted(self) -> bool:
        """Whether to make another attempt."""
        raise NotImplementedError

    def start(self) -> None:
        """Make an attempt here. Whatever it raises, the timer makes the next."""
        always(self.attempt, self._set_alarm)

    def _set_alarm(self) -> None:
        if self.is_wanted():
            timer.watch(self, monotonic() + self._pause)

    def _on_time(self) -> None:
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        if self.is_wanted():
            self.start()
