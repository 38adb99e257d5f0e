"""The standard library's private names, and its threads as they are without gevent.

No other module uses a private name of the standard library, so a new Python can break only this
one. gevent's monkey patching turns threads into greenlets, before or after lifeguard is imported.
A greenlet cannot run during a native call, so what has to is given the originals from here.
"""

import _thread
import atexit
import ctypes
import importlib
import logging
import opcode
import operator
import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from queue import SimpleQueue as _AnyQueue
from types import FrameType
from typing import Any, Generic, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Value = TypeVar("_Value")
_AFTER_YIELD_FROM = 2


def unpatched(module: str, name: str) -> Any:
    if (monkey := sys.modules.get("gevent.monkey")) is not None:
        return monkey.get_original(module, name)
    return getattr(importlib.import_module(module), name)


get_ident: Callable[[], int] = unpatched("_thread", "get_ident")
start_new_thread: Callable[[Callable[[], object], tuple[()]], int] = unpatched(
    "_thread", "start_new_thread"
)
sleep: Callable[[float], None] = unpatched("time", "sleep")
ThreadLocal: type[threading.local] = unpatched("_thread", "_local")
RLock: Callable[[], Any] = unpatched("_thread", "RLock")
SimpleQueue: type[_AnyQueue[Any]] = unpatched("_queue", "SimpleQueue")

get_frame: Callable[[int], FrameType] = sys._getframe
current_frames: Callable[[], dict[int, FrameType]] = sys._current_frames
has_gil: Callable[[], bool] = getattr(sys, "_is_gil_enabled", lambda: True)
run_atexit_hooks: Callable[[], None] = atexit._run_exitfuncs
DummyThread: type[threading.Thread] = threading._DummyThread
FORK_EXEC = ("_posixsubprocess", "fork_exec")  # how multiprocessing starts a new interpreter
SHM_OPEN = ("_posixshmem", "shm_open")  # how it makes shared memory

# These take and give plain numbers, and unlike `signal`'s own, are not Python code.
get_python_handler: Callable[[int], Any] = unpatched("_signal", "getsignal")
set_python_handler: Callable[[int, Any], object] = unpatched("_signal", "signal")
get_c_handler: Callable[[int], int | None] = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)
set_c_handler: Callable[[int, int | None], object] = ctypes.PYFUNCTYPE(
    ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p
)(("PyOS_setsig", ctypes.pythonapi))

CtypesPointer: type[Any] = ctypes._Pointer
CtypesFunction: type[Any] = ctypes._CFuncPtr  # type: ignore[attr-defined]


def reentrant_mutex() -> tuple[Any, Callable[[], bool]]:
    """A real RLock, and a function that tells whether this thread holds it."""
    mutex = RLock()
    return mutex, mutex._is_owned


class cached_property(Generic[_Value]):
    """Python 3.11's has one lock for a whole class, which a fork can leave held for good."""

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: object = None) -> _Value:
        if instance is None:
            return cast(_Value, self)
        value: _Value = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


def keep_forever(obj: object) -> None:
    """Add a reference that outlasts the interpreter's finalization."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(obj))


def unbroken_entry(function: _Function) -> _Function:
    """Keep a pending Ctrl-C from being raised as a function is entered, before its first `try`.

    A function begins with a RESUME instruction, which runs signal handlers unless its argument says
    that it follows a `yield from`. So it is made to say that. The next call or loop runs them.
    """
    code = bytearray(function.__code__.co_code)
    at = 2 * code[::2].index(opcode.opmap["RESUME"])
    code[at + 1] = _AFTER_YIELD_FROM
    function.__code__ = function.__code__.replace(co_code=bytes(code))
    return function


def is_threads_own_context(variable: ContextVar[Any]) -> bool:
    """Whether this is the context that the thread began with, as far as one variable can tell.

    From Python 3.14 that may be a copy of the context of whoever started the thread.
    """
    thread = threading._active.get(get_ident())  # type: ignore[attr-defined]
    context = getattr(thread, "_context", None)
    return context is not None and context.get(variable) is variable.get()


def main_thread_ident() -> int:
    """As the system knows it, also under gevent."""
    hub = sys.modules.get("gevent.hub")
    ident: int = threading.main_thread().ident if hub is None else hub.MAIN_THREAD_IDENT  # type: ignore[assignment]
    return ident


def threads_are_greenlets() -> bool:
    return _thread.start_new_thread is not start_new_thread


def running_asyncio_loop() -> Any:
    """This thread's running loop, or None. Never imports asyncio."""
    find = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return None if find is None else find()


def kept_by_ctypes(data: Any) -> Any:
    """The Python objects that a ctypes object keeps alive."""
    return data._objects


def in_forked_child(reset: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def before_joining_threads(hook: Callable[[], object]) -> None:
    """Call `hook` at exit, before non-daemon threads are joined. RuntimeError if it is too late."""
    threading._register_atexit(hook)  # type: ignore[attr-defined]


def after_joining_threads(hook: Callable[[], object]) -> None:
    """Call `hook` once non-daemon threads are joined, even in a process that skips atexit."""
    join = threading._shutdown  # type: ignore[attr-defined]

    def join_then_call() -> None:
        try:
            join()
        finally:
            hook()

    if join.__module__ != __name__:
        threading._shutdown = join_then_call  # type: ignore[attr-defined]


def multiprocessing_start_method() -> str | None:
    """How multiprocessing started this process, or None if it did not."""
    multiprocessing = sys.modules.get("multiprocessing")
    parent_process = getattr(multiprocessing, "parent_process", None)
    if multiprocessing is None or parent_process is None or parent_process() is None:
        return None
    method = getattr(multiprocessing.current_process(), "_start_method", None)
    return method or multiprocessing.get_start_method(allow_none=True) or "fork"


def this_python() -> tuple[list[str], dict[str, str]]:
    """The command and the environment that start an interpreter like this one.

    On Windows, a virtual environment's python.exe only launches the real one as its child. Like
    multiprocessing, this starts the real one directly.
    """
    flags = vars(importlib.import_module("subprocess"))["_args_from_interpreter_flags"]()
    executable, environment = sys.executable, dict(os.environ)
    base = getattr(sys, "_base_executable", executable)
    if sys.platform == "win32" and base != executable:
        executable, environment["__PYVENV_LAUNCHER__"] = base, executable
    return [executable, *flags], environment


def logging_lock() -> Any:
    return logging._lock  # type: ignore[attr-defined]


def is_held_here(rlock: Any) -> bool:
    return bool(rlock._is_owned())


def join_threads() -> None:
    """What the interpreter does first at exit: call `threading`'s hooks and join its threads."""
    threading._shutdown()  # type: ignore[attr-defined]


def run_module_as_main(name: str, alter_argv: bool = True) -> None:
    """What `python -m` calls. For a missing module, see `is_missing_main`."""
    vars(importlib.import_module("runpy"))["_run_module_as_main"](name, alter_argv)


def is_missing_main(error: BaseException | None) -> bool:
    """Whether this is the context of the SystemExit with which `run_module_as_main` gave up."""
    return isinstance(error, vars(importlib.import_module("runpy"))["_Error"])


def around_imports(before: Callable[[str], object], after: Callable[[str], object]) -> None:
    """Call these with the name of each module that is loaded, adding no frame to its import."""
    bootstrap = vars(importlib.import_module("importlib._bootstrap"))
    for name in "_ModuleLockManager", "_HierarchicalLockManager":  # 3.15's, for a submodule
        if name in bootstrap:
            bootstrap[name] = _announcing(bootstrap[name], before, after)


def _announcing(base: Any, before: Callable[[str], object], after: Callable[[str], object]) -> type:
    class Manager(base):  # type: ignore[misc]
        def __enter__(self) -> None:
            before(self._name)
            try:
                super().__enter__()
            except BaseException:
                after(self._name)
                raise

        def __exit__(self, *details: object) -> None:
            try:
                super().__exit__(*details)
            finally:
                after(self._name)

    return Manager


# Where the standard library makes what it then keeps for the whole process, a loop or a queue.
_HELPERS = {f"multiprocessing.{name}" for name in ("resource_tracker", "resource_sharer", "heap")}
_KEEPERS = {
    "multiprocessing.forkserver": "ensure_running",
    "multiprocessing.queues": "_start_thread",
    "multiprocessing.util": "get_temp_dir",
    "asyncio.events": "get_event_loop",
    "asyncio.base_events": "run_in_executor",
}


def keeps_for_itself(module: str, function: str) -> bool:
    return module in _HELPERS or _KEEPERS.get(module) == function


def semaphore_name(value: Any) -> str | None:
    """The name, if this is the core of one of multiprocessing's locks and it has one."""
    is_lock = type(value) is getattr(sys.modules.get("_multiprocessing"), "SemLock", None)
    return value.name if is_lock else None


def shrink_interned_strings(size: int) -> None:
    """Make the interpreter rebuild its table of interned strings, if that takes `size` bytes.

    `pathlib` interns each part of a path. The table does not shrink when they go, but only once its
    spare slots are used up. Where interned strings are never freed, there is nothing to gain.
    """
    if sys.version_info[:2] != (3, 12) and has_gil() and size < 100_000_000:
        deque(map(sys.intern, map(hex, range(size // 16))), maxlen=0)


def intercept_warnings(is_taken: Callable[[warnings.WarningMessage], bool]) -> None:
    """Offer each warning that passes the filters. Unlike `showwarning`, this gets its source."""
    show = vars(warnings)["_showwarnmsg"]
    vars(warnings)["_showwarnmsg"] = lambda message: is_taken(message) or show(message)


def warning_filters() -> list[Any]:
    """The list in force, which from Python 3.14 may belong to the context."""
    return cast(list[Any], getattr(warnings, "_get_filters", lambda: warnings.filters)())


def warning_recorder() -> object:
    """Something that each `catch_warnings(record=True)` changes."""
    if getattr(warnings, "_use_context", False):
        return vars(warnings)["_get_context"]()
    return vars(warnings)["_showwarnmsg_impl"]


class _Condition(threading.Condition):
    """Condition's own two methods are Python, so Ctrl-C can land in them with the lock held."""

    __enter__ = property(operator.attrgetter("_lock.__enter__"))
    __exit__ = property(operator.attrgetter("_lock.__exit__"))


class SafeFuture(Future[_Value]):
    """Ctrl-C in `result()` cannot leave it locked, and so hang the worker that completes it."""

    def __init__(self) -> None:
        super().__init__()
        self._condition = _Condition()
