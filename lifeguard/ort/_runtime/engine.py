"""An OrtSession as the value of a handle, and the calls that run it."""

import contextlib
import dataclasses
from collections.abc import Mapping
from concurrent.futures import Executor
from ctypes import byref, c_char_p, c_void_p
from typing import Any

import numpy as np
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from lifeguard._loading.heap import Footprint

from .._backend.call import DENORMAL_AS_ZERO, LOG_FATAL_ONLY, SHRINK_ARENA, Call, Feed, Names
from .._backend.runner import Engine
from .._model import damage, identity
from .._model.private import ExternalData
from .._model.size import stored_size
from .api import held, result_of
from .call import fast_run, run
from .env import Env
from .model import Argument, Options, arguments, cancel_load, create_session
from .tensors import NUMERIC, Array, packed

_BORROW_BYTES = "session.use_ort_model_bytes_directly"
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class NativeCall(Call):
    """It borrows OrtRunOptions from the engine. Terminating them is for good.

    The end of `execute` and `interrupt` race to pop them from `_options`. If `execute` wins, they
    go back unharmed. Otherwise both are using them, and the second to finish releases them.
    `interrupt` can win only under the call's lease, so the engine is there.
    """

    __slots__ = ("_options", "_users")

    def __init__(self, output_names: Names, input_feed: Feed, run_options: Any) -> None:
        if run_options is not None:
            raise TypeError(
                "run_options belong to the stock package, which a Runtime does not use; "
                "stop a run with timeout= or cancel(), or use lifeguard.ort.InferenceSession"
            )
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list of names or None, not {output_names!r}")
        if type(input_feed) is not dict and not isinstance(input_feed, Mapping):
            raise TypeError(f"input_feed must be a mapping, not {type(input_feed).__name__}")
        self.output_names, self.input_feed = output_names, input_feed
        self.stopped, self.can_stop = False, True
        self._options: list[tuple[NativeEngine, int]] = []
        self._users = [None]  # besides the last

    def execute(self, engine: "NativeEngine") -> list[Array]:
        try:
            options = engine.spare_options.pop()
        except IndexError:
            options = engine.create_options()
        try:
            # `cancel` writes and reads these two in the opposite order, so one side sees both.
            self._options.append((engine, options))
            if self.stopped:
                self.interrupt()
            return engine.execute(options, self.output_names, self.input_feed)
        finally:
            try:
                self._options.pop()
            except IndexError:
                self._finish_with(engine, options)
            else:
                engine.spare_options.append(options)

    def interrupt(self) -> None:
        try:
            engine, options = self._options.pop()
        except IndexError:
            return
        engine.env.api.RunOptionsSetTerminate(options)
        self._finish_with(engine, options)

    def _finish_with(self, engine: "NativeEngine", options: int) -> None:
        try:
            self._users.pop()
        except IndexError:
            engine.release_options(options)


class NativeEngine(Engine):
    """An OrtSession and its signature. It can be released whether or not `load` succeeded."""

    def __init__(self, env: Env, name: str, executor: Executor | None) -> None:
        super().__init__(name, NativeCall, executor)
        self.env = env
        self.pointer = c_void_p()
        self.spare_options: list[int] = []
        self._run_options: set[int] = set()  # all that exist, spare or not
        self._load_options = c_void_p()  # they last as long as this, so a cancel may come late
        self._model: bytes | None = None  # while the session points into it
        self._footprint: Footprint | None = None
        self._interrupted = False  # whether its close found calls in flight

    def load(self, model: str | bytes, options: Options) -> None:
        api = self.env.api
        self.flushes_denormals = options.config.get(DENORMAL_AS_ZERO) == "1"
        if isinstance(model, bytes) and options.config.get(_BORROW_BYTES) == "1":
            self._model = model
        self._footprint = Footprint()
        try:
            self._create(model, options)
        except Exception as error:
            if "CreateEnvWithGlobalThreadPools" in str(error):
                raise RuntimeError(
                    "another package has already made this library's one OrtEnv, and with no "
                    "thread pool to share. Make the Runtime before using that package, give it a "
                    "copy of the library, or use lifeguard.ort.InferenceSession"
                ) from error
            damage.explain(error, model, data_is_beside=_DATA_FOLDER not in options.config)
            raise
        finally:
            size = 0
            with contextlib.suppress(OSError):
                size = stored_size(model) if self.pointer else 0
            self._footprint.settle(size)
        created = result_of(api.CreateAllocator, self.pointer, api.cpu)
        with held(created, api.ReleaseAllocator, "OrtAllocator") as arena:
            api.AllocatorFree(arena, result_of(api.AllocatorAlloc, arena, 1))  # see SHRINK_ARENA
        self.inputs = arguments(api, self.pointer, "Input")
        self.outputs = arguments(api, self.pointer, "Output")
        self.initializers = arguments(api, self.pointer, "OverridableInitializer")
        self._required = [each.name for each in self.inputs.values() if each.type != "optional"]
        self._fast_run = fast_run(api, self.pointer)
        self._all_outputs = tuple(self.outputs)
        self._numeric_outputs = {name for name, each in self.outputs.items() if _is_numeric(each)}
        # The names of a feed that needs no further checks, if there is such a feed.
        numeric = all(map(_is_numeric, self.inputs.values()))
        self._usual_feed = self.inputs.keys() if numeric else None

    def _create(self, model: str | bytes, options: Options) -> None:
        env = self.env
        assert env.pointer is not None
        folder = options.config.get(_DATA_FOLDER)
        data = ExternalData(model, folder)
        paths = [model, *data.paths] if isinstance(model, str) else data.paths
        with identity.not_overwritten(paths), contextlib.ExitStack() as stack:
            if data.locations:
                model = stack.enter_context(data.in_a_folder())
                config = dict(options.config)
                config.pop(_DATA_FOLDER, None)
                options = dataclasses.replace(options, config=config)
            create_session(env.api, env.pointer, model, options, self.pointer, self._load_options)

    def shrink_arena(self) -> None:
        api, name = self.env.api, c_char_p(self._all_outputs[0].encode())
        with held(result_of(api.CreateRunOptions), api.ReleaseRunOptions, "RunOptions") as options:
            api.AddRunConfigEntry(options, *map(str.encode, SHRINK_ARENA))
            api.RunOptionsSetRunLogSeverityLevel(options, LOG_FATAL_ONLY)
            api.RunOptionsSetTerminate(options)
            with contextlib.suppress(Fail, InvalidArgument):  # the second if it has no arena
                api.Run(self.pointer, options, None, None, 0, byref(name), 1, byref(c_void_p()))

    def cancel_load(self) -> None:
        cancel_load(self.env.api, self._load_options)

    def note_interruption(self) -> None:
        self._interrupted = True

    def create_options(self) -> int:
        options: int = result_of(self.env.api.CreateRunOptions)
        self._run_options.add(options)
        return options

    def release_options(self, options: int) -> None:
        self._run_options.remove(options)
        self.env.api.ReleaseRunOptions(options)

    def release(self) -> None:
        api = self.env.api
        api.ReleaseSession(self.pointer)
        api.ReleaseSessionOptions(self._load_options)
        for options in self._run_options.copy():
            self.release_options(options)
        self._model = None
        self.overriders.clear()
        if self._footprint is not None:
            self._footprint.give_back(wait=not self._interrupted)

    def execute(self, options: int, output_names: Names, input_feed: Feed) -> list[Array]:
        names = tuple(output_names) if output_names else self._all_outputs
        numeric = self._numeric_outputs.issuperset(names)
        if numeric and type(input_feed) is dict and input_feed.keys() == self._usual_feed:
            outputs = self._fast_run(options, names, input_feed)
            if outputs is not None:
                return outputs
        if not numeric:
            self._check_outputs(names)
        feed = self._packed(input_feed)
        outputs = self._fast_run(options, names, feed) if numeric else None
        return run(self.env.api, self.pointer, options, names, feed) if outputs is None else outputs

    def _check_outputs(self, names: tuple[str, ...]) -> None:
        for name in names:
            if name not in self.outputs:
                raise InvalidArgument(f"no output is named {name!r}; see get_outputs()")
            if self.outputs[name].dtype is None:
                raise _unsupported("output", self.outputs[name])

    def _packed(self, input_feed: Feed) -> dict[str, Array]:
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


def _is_numeric(argument: Argument) -> bool:
    return argument.dtype is not None and argument.dtype in NUMERIC
