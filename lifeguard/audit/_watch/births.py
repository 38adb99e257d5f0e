"""Noting where things are made, by audit events where Python has them and by wrappers elsewhere.

A hook is installed by the first watch that needs it. It then stays, since an audit hook cannot be
removed and others may have wrapped a wrapper, and it does nothing while no watch is recording.
Hooks run on any thread and inside the collector, so they take no lock.
"""

from __future__ import annotations

import functools
import itertools
import pkgutil
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any

from ..._platform.stdlib import (
    ThreadLocal,
    get_frame,
    get_ident,
    in_forked_child,
    keeps_for_itself,
)
from .._recorder import Origin, recorder
from .._stack import PLUMBING, RUNNER, Stack, author, capture
from . import imports

# Where the standard library runs, or takes on, work that may be anyone's.
_WORK = {"concurrent.futures.thread": {"run", "submit"}, "concurrent.futures.process": {"submit"}}

recording: dict[object, None] = {}  # the watches that are charging someone
of_threads: weakref.WeakKeyDictionary[threading.Thread, Birth] = weakref.WeakKeyDictionary()
native_ids: deque[int | None] = deque(maxlen=256)  # of the latest Python threads
now: Callable[[], int] = itertools.count().__next__

_of_executors: weakref.WeakKeyDictionary[object, Birth] = weakref.WeakKeyDictionary()
_handlers: dict[str, list[Callable[..., object]]] = {}
_here = ThreadLocal()

in_forked_child(recording.clear)  # until the child begins a test or block of its own
in_forked_child(imports.listeners.clear)


@dataclass(slots=True, eq=False)
class Birth:
    origin: Origin
    time: int  # from `now`
    thread: int
    import_depth: int = 0
    parent: Birth | None = None  # of the thread that it was made on


def note() -> Birth:
    """The birth of what is being made now."""
    parent, accounts = _birth_of_this_thread(), recorder.accounts()
    frame, is_kept = _maker(get_frame(1))
    stack: Stack = getattr(_here, "submitted_at", ())
    if is_kept or not accounts:
        accounts = ()
    else:
        stack = capture(frame) + stack
        if (executors := getattr(_here, "executors_accounts", None)) is not None:
            accounts = executors
        elif frame is None:  # it works for whoever started it
            accounts = () if parent is None else parent.origin.accounts
    return Birth(Origin(stack, accounts, None), now(), get_ident(), imports.depth(), parent)


def _maker(frame: FrameType | None) -> tuple[FrameType | None, bool]:
    """The frame that asked for a thing, or None on a thread that runs only the standard library.

    With it, whether the test runner or the standard library is to keep the thing for itself.
    """
    while frame is not None:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if (by := author(code.co_filename)) is not PLUMBING:
            return frame, by is RUNNER
        if keeps_for_itself(module, code.co_name):
            return frame, True
        if code.co_name in _WORK.get(module, ()):
            return frame, False
        frame = frame.f_back
    return None, False


def _birth_of_this_thread() -> Birth | None:
    if not hasattr(_here, "birth"):
        ident = get_ident()  # `current_thread` would make a Thread for one that C code started
        mine = (of_threads.get(thread) for thread in threading.enumerate() if thread.ident == ident)
        _here.birth = next(mine, None)
    birth: Birth | None = _here.birth
    return birth


def on_event(event: str, handler: Callable[..., object]) -> None:
    """Call `handler` with the arguments of each such audit event, while a watch is recording."""
    if not _handlers:
        sys.addaudithook(_hear)
    _handlers.setdefault(event, []).append(handler)


def _hear(event: str, args: Any, handlers: Any = _handlers, recording: Any = recording) -> None:
    """It is still called once finalization has cleared this module's globals."""
    if event in handlers and recording:
        for handler in handlers[event]:
            handler(*args)


def after_call(module: str, path: str, hear: Callable[[Any], object]) -> None:
    """Give `hear` what a function returns, or a method's `self`, while a watch is recording."""

    def around(function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            result = function(*args, **kwargs)
            if recording:
                hear(args[0] if "." in path else result)
            return result

        return wrapper

    wrap(module, path, around)


class _BuiltIn:
    """Like a built-in function, it is pickled by name, and a class makes no method of it."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function = name, function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return pkgutil.resolve_name, (self._name,)

    def __repr__(self) -> str:
        return repr(vars(self)["__wrapped__"])


def wrap(module: str, path: str, around: Callable[[Any], Callable[..., Any]]) -> None:
    """Replace a module's `function` or `Class.method`, if this platform has it."""

    def replace(loaded: ModuleType) -> None:
        class_name, _, name = path.rpartition(".")
        owner = getattr(loaded, class_name, None) if class_name else loaded
        if owner is None or (original := getattr(owner, name, None)) is None:
            return
        if isinstance(original, BuiltinFunctionType):
            wrapper: Any = _BuiltIn(f"{module}:{path}", around(original))
        else:
            wrapper = around(original)
        setattr(owner, name, functools.wraps(original)(wrapper))

    imports.when_imported(module, replace)


@functools.cache
def install() -> None:
    """Follow threads and executors, since they make things on behalf of others."""
    wrap("threading", "Thread.start", _around_start)
    for module, name in [("thread", "ThreadPoolExecutor"), ("process", "ProcessPoolExecutor")]:
        after_call(f"concurrent.futures.{module}", f"{name}.__init__", _note_executor)
        wrap(f"concurrent.futures.{module}", f"{name}.submit", _around_submit)


def _around_start(start: Callable[..., None]) -> Callable[..., None]:
    def wrapper(thread: threading.Thread, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        if not recording:
            return start(thread, *args, **kwargs)
        of_threads.setdefault(thread, note())
        start(thread, *args, **kwargs)
        native_ids.append(thread.native_id)

    return wrapper


def _note_executor(executor: object) -> None:
    _of_executors[executor] = note()


def _around_submit(submit: Callable[..., Any]) -> Callable[..., Any]:
    """An executor starts its workers as work comes, but they belong to whoever made it."""

    def wrapper(executor: object, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not recording:
            return submit(executor, *args, **kwargs)
        birth, outer = _of_executors.get(executor), getattr(_here, "executors_accounts", None)
        is_imported = birth is None or birth.import_depth > imports.depth()
        _here.executors_accounts = () if birth is None or is_imported else birth.origin.accounts
        if args and type(executor).__module__ == "concurrent.futures.thread":
            args = (functools.partial(_work_for, capture(get_frame(1)), args[0]), *args[1:])
        try:
            return submit(executor, *args, **kwargs)
        finally:
            _here.executors_accounts = outer

    return wrapper


def _work_for(stack: Stack, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A worker's stack does not say who gave it the work."""
    __tracebackhide__ = True
    _here.submitted_at = stack
    try:
        return function(*args, **kwargs)
    finally:
        _here.submitted_at = ()
