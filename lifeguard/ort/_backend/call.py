"""One run of a model, and the ways in which it is stopped."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from lifeguard._loading import floats, rest
from lifeguard._loading.errors import stop_error

Names: TypeAlias = Sequence[str] | None
Feed: TypeAlias = Mapping[str, Any]
Outputs: TypeAlias = list[Any]

DENORMAL_AS_ZERO = "session.set_denormal_as_zero"

# ONNX Runtime shrinks its arena only at the end of a run that has this entry. It does so even if
# the run was terminated before its first node, and such a run needs no inputs. It never frees the
# arena's first region, which is as large as the first request. So a load makes a small request.
SHRINK_ARENA = "memory.enable_memory_arena_shrinkage", "cpu:0"
LOG_FATAL_ONLY = 4


class Call:
    """A backend subclasses this with `execute` and `interrupt`.

    A call is made before its lease is taken, so making one must not touch the resource. The
    constructor takes the arguments of `run`, and sets these slots.
    """

    __slots__ = ("can_stop", "input_feed", "output_names", "stopped")
    can_stop: bool
    stopped: bool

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

    def finish(self) -> None:
        """Called, perhaps, after a run that succeeded, once nothing can stop it any more."""

    def cancel(self, engine: Any = None) -> None:
        """Serves as a lease's `on_cancel`, and as the `cancel` of `lifeguard.call`."""
        self.stopped = True
        self.interrupt()

    def perform(self, engine: Any) -> Any:
        """Execute, unless stopped. A run that ends before it is stopped keeps its result."""
        if self.stopped:
            raise stop_error(f"the run of {engine.name!r}")
        try:
            if engine.flushes_denormals:
                return floats.call_flushing(self.execute, engine)
            return self.execute(engine)
        except Exception as error:
            if self.stopped and self.can_stop:
                raise stop_error(f"the run of {engine.name!r}") from error
            raise
        finally:
            rest.note_run(engine)

    def stopping(self, timeout: float | None, interruptible: bool = False) -> dict[str, Any]:
        """The keywords with which `lifeguard.call` and its kin stop this run."""
        if self.can_stop:
            return {"timeout": timeout, "cancel": self.cancel}
        if timeout is not None or interruptible:
            raise ValueError(
                "timeout= and interruptible= cannot stop a run whose RunOptions were made before "
                "lifeguard.ort was imported, as those cannot be copied. Import it first."
            )
        return {}
