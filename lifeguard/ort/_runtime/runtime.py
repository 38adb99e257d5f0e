"""Runtime: one library, its Env, and the sessions that share that Env's thread pool.

    Env (Runtime.handle)  owns its sessions, and needs the library and the threads
    Library               owns the caller threads and the destructor thread, with unload=True

The library is closed by the Env's destructor rather than with the Env, because a session that has
another owner, or a share of one, outlives the runtime's close and still has runs to make.

A thread that has called Run keeps the library mapped until it ends, and the main thread never ends.
So a runtime that is to be unloaded makes its calls on threads of its own.
"""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from ctypes import c_void_p
from typing import Any, SupportsIndex, TypeVar

from lifeguard import BusyError, CallCancelledError, Closeable, Handle, Library, ThreadPool
from lifeguard._loading.errors import empty_frames
from lifeguard._loading.load import Load

from .api import Api
from .engine import NativeEngine
from .env import Env
from .library import bundled_library
from .model import Options
from .session import RuntimeSession

T = TypeVar("T")

_CALLERS = min(32, (os.cpu_count() or 1) + 4)

# How long the teardown waits for the callers, which by then can only be in futures' callbacks. One
# of those may itself be waiting for the teardown.
_CALLBACK_GRACE = 1.0


class Runtime(Closeable):
    """ONNX Runtime through its C API, with one thread pool for all its sessions.

    `library` is the path of the shared library; the default is the one in the onnxruntime wheel.
    `threads` counts the threads that work on a run, the caller included. With `unload=True`, close
    also removes the library from the process.
    """

    __module__ = "lifeguard.ort"

    def __init__(
        self,
        library: str | os.PathLike[str] | None = None,
        *,
        threads: int | None = None,
        unload: bool = False,
        owner: Any = None,
    ) -> None:
        if threads is not None:
            threads = _integer("threads", threads, range(1, 2**31))
        self._library = Library(bundled_library() if library is None else library, unload=unload)
        self._callers: ThreadPool | None = None
        self._destroy_on: Any = "off-loop"
        with contextlib.ExitStack() as undo:
            undo.callback(self._library.close)
            get_base = self._library.function("OrtGetApiBase", c_void_p, [])
            pools: list[ThreadPool] = []
            if unload:
                self._callers = ThreadPool(_CALLERS, name="ort-caller", owner=self._library)
                self._destroy_on = ThreadPool(1, name="ort-destructor", owner=self._library)
                pools = [self._callers, self._destroy_on]
            self._handle = Handle(
                Env(),
                functools.partial(_tear_down, self._library, pools),
                name="ort.Runtime",
                owner=owner,
                needs=[self._library, *pools],
                destroy_on=self._destroy_on,
            )
            undo.callback(self._handle.close)
            self._call(self._handle, lambda env: env.open(Api(get_base()), threads))
            undo.pop_all()

    @property
    def handle(self) -> Handle[Any]:
        """The handle that guards the Env, and owns the sessions."""
        return self._handle

    @property
    def library(self) -> Library:
        return self._library

    def session(
        self,
        model: str | os.PathLike[str] | bytes,
        *,
        name: str | None = None,
        owner: Any = None,
        graph_optimization_level: SupportsIndex = 99,
        enable_cpu_mem_arena: bool = True,
        enable_mem_pattern: bool = True,
        log_severity_level: int = 2,
        config: Mapping[str, str] | None = None,
    ) -> RuntimeSession:
        """Load a model from a path or from its bytes. The options are those of SessionOptions.

        The runtime owns the session. Given another `owner`, the session only needs the runtime,
        whose teardown then waits for it.
        """
        source = _source(model)
        options = Options(
            _integer("graph_optimization_level", graph_optimization_level, (0, 1, 2, 3, 99)),
            enable_cpu_mem_arena,
            enable_mem_pattern,
            _integer("log_severity_level", log_severity_level, range(5)),
            _config({} if config is None else config),
        )
        if name is None:
            name = os.path.basename(source) if isinstance(source, str) else "model"
        with self._handle.lease() as env:
            engine = NativeEngine(env, name, self._callers)
            handle = Handle(
                engine,
                NativeEngine.release,
                name=name,
                owner=self._handle if owner is None else owner,
                needs=[] if owner is None else [self._handle],
                cancel=NativeEngine.note_interruption,
                destroy_on=self._destroy_on,
                warn=False,
            )
        load = functools.partial(engine.load, source, options)
        try:
            Load(name, load, engine.cancel_load, handle, self._callers).result()
            handle.lease().release()  # raises if it was closed while it loaded
        except BaseException as error:
            empty_frames(error)
            del model, source, load  # the error keeps this frame
            stopped = isinstance(error, CallCancelledError) or not isinstance(error, Exception)
            handle.close(wait=not stopped)  # a load that was stopped may not have ended
            raise
        return RuntimeSession(handle, engine)

    def _call(self, handle: Handle[T], function: Callable[[T], None]) -> None:
        """Call into the library under a lease, on a thread that may."""

        def leased() -> None:
            with handle.lease() as value:
                function(value)

        if self._callers is None:
            return leased()
        try:
            return self._callers.submit(leased).result()
        except CancelledError:
            self._callers.lease().release()  # only their close cancels; this raises its error
            raise


def _tear_down(library: Library, pools: list[ThreadPool], env: Env) -> None:
    """The Env's destructor. It needs what it closes, so that goes when it has returned."""
    env.release()
    for pool in pools:
        with contextlib.suppress(BusyError):
            pool.close(timeout=_CALLBACK_GRACE)
    library.close(wait=False)


def _source(model: object) -> str | bytes:
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a path or bytes, not {type(model).__name__}")
    if "\0" in (path := os.fsdecode(model)):
        raise ValueError(f"the path {path!r} contains a null character")
    return path


def _integer(parameter: str, value: Any, allowed: Sequence[int]) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{parameter} must be an int, not {value!r}")
    if (number := operator.index(value)) not in allowed:
        raise ValueError(f"{parameter} must be in {allowed}, not {number}")
    return number


def _config(config: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(config, Mapping) or not all(
        isinstance(text, str) for entry in config.items() for text in entry
    ):
        raise TypeError(f"config must map str to str, not {config!r}")
    return dict(config)
