"""A session of a Runtime, as users see it."""

from lifeguard import Handle

from .._backend.runner import Reference, Session
from .engine import NativeEngine
from .model import Argument


class RuntimeSession(Session):
    """What `Runtime.session` returns."""

    def __init__(self, handle: Handle[NativeEngine], engine: NativeEngine) -> None:
        self._reference, self._engine = Reference(handle, engine), engine

    def get_inputs(self) -> list[Argument]:
        """The inputs that a run must be fed."""
        return list(self._engine.inputs.values())

    def get_outputs(self) -> list[Argument]:
        """The outputs, in the order in which `run(None, ...)` returns them."""
        return list(self._engine.outputs.values())

    def get_overridable_initializers(self) -> list[Argument]:
        """The inputs that have a default in the model."""
        return list(self._engine.initializers.values())
