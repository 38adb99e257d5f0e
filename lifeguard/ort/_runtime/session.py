"""A session of a Runtime, as users see it."""

from lifeguard import Handle

from .._backend.runner import Session
from .engine import NativeCall, NativeEngine
from .model import Argument


class RuntimeSession(Session):
    """What `Runtime.session` returns."""

    _call_type = NativeCall

    def __init__(self, handle: Handle[NativeEngine], engine: NativeEngine) -> None:
        self._handle, self._engine, self._executor = handle, engine, engine.executor

    def get_inputs(self) -> list[Argument]:
        """The inputs that a run must be fed."""
        return list(self._engine.inputs.values())

    def get_outputs(self) -> list[Argument]:
        """The outputs, in the order in which `run(None, ...)` returns them."""
        return list(self._engine.outputs.values())

    def get_overridable_initializers(self) -> list[Argument]:
        """The inputs that have a default in the model."""
        return list(self._engine.initializers.values())
