"""One run of a model, and the ways in which it is stopped."""

import numbers
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any, TypeAlias

from lifeguard import CallCancelledError, DeadlineError

from ._deadlines import deadlines

Names: TypeAlias = Sequence[str] | None
Feed: TypeAlias = Mapping[str, Any]
Outputs: TypeAlias = list[Any]


class Call:
    """A backend subclasses this with `execute` and `interrupt`.

    A call is made before its lease is taken, so making one must not touch the resource.
    """

    __slots__ = ("deadline", "input_feed", "output_names", "run_options", "stopped_by")

    def __init__(self, output_names: Names, input_feed: Feed, run_options: Any) -> None:
        self.output_names = output_names
        self.input_feed = input_feed
        self.run_options = run_options  # the caller's own, which `interrupt` must leave alone
        self.deadline: float | None = None
        self.stopped_by: type[CallCancelledError] | None = None

    def execute(self, engine: Any) -> Any:
        """Run the model. `engine` is the handle's value, and this thread holds a lease on it."""
        raise NotImplementedError

    def interrupt(self) -> None:
        """Make `execute` fail soon, with any error.

        It comes from any thread, before, during or after `execute`, perhaps more than once and
        perhaps after the lease has gone. It must be sticky, and must not block or raise.
        `stopped_by` is set first.
        """
        raise NotImplementedError

    def set_timeout(self, timeout: float) -> None:
        if type(timeout) is not float and not isinstance(timeout, (int, numbers.Real)):
            raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
        if not timeout >= 0:
            raise ValueError(f"timeout must be zero or more seconds, not {timeout!r}")
        if self.run_options is not None:
            raise unstoppable("timeout")
        self.deadline = monotonic() + float(timeout)

    def cancel(self) -> None:
        self.stopped_by = self.stopped_by or CallCancelledError
        self.interrupt()

    def expire(self) -> None:
        self.stopped_by = self.stopped_by or DeadlineError
        self.interrupt()

    def perform(self, engine: Any) -> Any:
        """Execute within the deadline. A run that ends before it is stopped keeps its result.

        If `stopped_by` is unset afterwards, the deadline will never stop this call.
        """
        deadline = self.deadline
        try:
            if deadline is not None:
                if deadline > monotonic():
                    deadlines.watch(self.expire, deadline)
                else:
                    self.expire()
            if not self.stopped_by:
                return self.execute(engine)
        except Exception as error:
            if self.stopped_by and self.run_options is None:
                raise _stop_error(self.stopped_by, engine.name) from error
            raise
        finally:
            if deadline is not None and not deadlines.forget(self.expire):
                self.stopped_by = self.stopped_by or DeadlineError
        raise _stop_error(self.stopped_by, engine.name)


def unstoppable(argument: str) -> ValueError:
    return ValueError(
        f"{argument}= cannot be combined with run_options: setting their terminate flag would "
        "stop every run that shares them"
    )


def _stop_error(kind: type[CallCancelledError], name: str) -> CallCancelledError:
    reason = "passed its deadline" if kind is DeadlineError else "was cancelled"
    return kind(f"the run of {name!r} {reason}")
