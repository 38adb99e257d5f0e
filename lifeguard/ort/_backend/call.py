"""One run of a model, and the ways in which it is stopped."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from lifeguard._loading.errors import stop_error

Names: TypeAlias = Sequence[str] | None
Feed: TypeAlias = Mapping[str, Any]
Outputs: TypeAlias = list[Any]


class Call:
    """A backend subclasses this with `execute` and `interrupt`.

    A call is made before its lease is taken, so making one must not touch the resource.
    """

    __slots__ = ("input_feed", "output_names", "run_options", "stopped")

    def __init__(self, output_names: Names, input_feed: Feed, run_options: Any) -> None:
        self.output_names = output_names
        self.input_feed = input_feed
        self.run_options = run_options  # the caller's own, which `interrupt` must leave alone
        self.stopped = False

    def execute(self, engine: Any) -> Any:
        """Run the model. `engine` is the handle's value, and this thread holds a lease on it."""
        raise NotImplementedError

    def interrupt(self) -> None:
        """Make `execute` fail soon, with any error.

        It comes from any thread, before, during or after `execute`, perhaps more than once, but
        only while the lease is held. It must be sticky, and must not block or raise. `stopped` is
        set first.
        """
        raise NotImplementedError

    def cancel(self, engine: Any = None) -> None:
        """Serves as a lease's `on_cancel`, and as the `cancel` of `lifeguard.call`."""
        self.stopped = True
        self.interrupt()

    def perform(self, engine: Any) -> Any:
        """Execute, unless stopped. A run that ends before it is stopped keeps its result."""
        try:
            if not self.stopped:
                return self.execute(engine)
        except Exception as error:
            if self.stopped and self.run_options is None:
                raise stop_error(f"the run of {engine.name!r}") from error
            raise
        raise stop_error(f"the run of {engine.name!r}")

    def stopping(self, timeout: float | None) -> dict[str, Any]:
        """The keywords with which `lifeguard.call` and its kin stop this run."""
        if self.run_options is None:
            return {"timeout": timeout, "cancel": self.cancel}
        if timeout is not None:
            raise unstoppable("timeout")
        return {}


def unstoppable(argument: str) -> ValueError:
    return ValueError(
        f"{argument}= cannot be combined with run_options: setting their terminate flag would "
        "stop every run that shares them"
    )
