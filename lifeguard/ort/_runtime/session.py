"""A session of a Runtime: the C API's backend for the shared run machinery."""

import functools
from collections.abc import Mapping
from concurrent.futures import Executor
from ctypes import c_void_p
from typing import Any

import numpy as np
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from lifeguard import Handle, Lease

from .._backend.call import Call, Feed, Names
from .._backend.runner import Engine, Session
from .api import result_of
from .call import run
from .env import Env
from .model import Argument, Options, arguments, create_session
from .tensors import Array, packed


class NativeCall(Call):
    """Its OrtRunOptions exist only during `execute`, under a lease whose cancelling terminates."""

    __slots__ = ("_options",)

    def __init__(self, output_names: Names, input_feed: Feed, run_options: Any) -> None:
        if run_options is not None:
            raise TypeError(
                "run_options belong to the stock package, which a Runtime does not use; "
                "stop a run with timeout= or cancel(), or use lifeguard.ort.InferenceSession"
            )
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list of names or None, not {output_names!r}")
        if not isinstance(input_feed, Mapping):
            raise TypeError(f"input_feed must be a mapping, not {type(input_feed).__name__}")
        super().__init__(output_names, input_feed, None)
        self._options: Lease[int] | None = None

    def execute(self, engine: "NativeEngine") -> list[Array]:
        api = engine.env.api
        names, feed = engine.fetches(self.output_names), engine.feed(self.input_feed)
        options = result_of(api.CreateRunOptions)
        terminate = functools.partial(self._terminate, api.RunOptionsSetTerminate, options)
        # Like what `held` holds, the options need no edge: the lease on the session outlasts them.
        with (
            Handle(options, api.ReleaseRunOptions, name="OrtRunOptions") as handle,
            (lease := handle.lease(on_cancel=terminate)),
        ):
            # `interrupt` writes and reads these two in the opposite order, so one side sees both.
            self._options = lease
            if self.stopped:
                lease.cancel()
            return run(api, engine.pointer, options, names, feed)

    def interrupt(self) -> None:
        if (lease := self._options) is not None:
            lease.cancel()

    def _terminate(self, set_terminate: Any, options: int) -> None:
        # A shutdown may cancel the options' lease before the session's.
        self.stopped = True
        set_terminate(options)


class NativeEngine(Engine):
    """An OrtSession and its signature. It can be released whether or not `load` succeeded."""

    call_type = NativeCall

    def __init__(self, env: Env, name: str, executor: Executor | None) -> None:
        self.env, self.name, self.executor = env, name, executor
        self.pointer = c_void_p()

    def load(self, model: str | bytes, options: Options) -> None:
        api = self.env.api
        assert self.env.pointer is not None
        create_session(api, self.env.pointer, model, options, self.pointer)
        self.inputs = arguments(api, self.pointer, "Input")
        self.outputs = arguments(api, self.pointer, "Output")
        self.initializers = arguments(api, self.pointer, "OverridableInitializer")
        self._required = [each.name for each in self.inputs.values() if each.type != "optional"]

    def release(self) -> None:
        self.env.api.ReleaseSession(self.pointer)

    def fetches(self, output_names: Names) -> list[str]:
        names = list(output_names or self.outputs)
        for name in names:
            if name not in self.outputs:
                raise InvalidArgument(f"no output is named {name!r}; see get_outputs()")
            if self.outputs[name].dtype is None:
                raise _unsupported("output", self.outputs[name])
        return names

    def feed(self, input_feed: Feed) -> dict[str, Array]:
        if missing := [name for name in self._required if name not in input_feed]:
            raise ValueError(f"inputs {missing} are missing from the feed {list(input_feed)}")
        return {name: self._array(name, value) for name, value in input_feed.items()}

    def _array(self, name: str, value: object) -> Array:
        argument = self.inputs.get(name) or self.initializers.get(name)
        if argument is None:
            raise InvalidArgument(f"no input is named {name!r}; see get_inputs()")
        if argument.dtype is None:
            raise _unsupported("input", argument)
        # What has a type of its own keeps it, for ONNX Runtime to check. Lists take the model's.
        if hasattr(value, "__array__"):
            return packed(name, np.asarray(value))
        if isinstance(value, list | tuple | int | float | complex | str | bytes):
            return packed(name, np.asarray(value, argument.dtype))
        raise TypeError(
            f"input {name!r} is a {type(value).__name__}, and Runtime takes arrays, lists and "
            "scalars; lifeguard.ort.InferenceSession takes all that the stock package does"
        )


def _unsupported(side: str, argument: Argument) -> TypeError:
    return TypeError(
        f"{side} {argument.name!r} has type {argument.type}, and Runtime handles only the tensors "
        "that numpy has; lifeguard.ort.InferenceSession handles every type"
    )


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
