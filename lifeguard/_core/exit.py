"""The shutdown at interpreter exit.

CPython joins the non-daemon threads, runs atexit hooks, and then freezes each daemon thread the
next time it wants the interpreter, without running its `finally` blocks. So an atexit hook is the
last moment at which a call can be drained, and nothing may be destroyed after it.

A multiprocessing child that was forked ends with `os._exit`, and skips or clears inherited atexit
hooks. The last thing that it does on every version is `threading._shutdown()`, which joins its
non-daemon threads; so in a child we wrap that. Hooks that run earlier would have to do the joining
themselves, and would hang on a thread that waits for the main one.
"""

import atexit
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from . import log
from .node import PROCESS, Fate, Node, all_nodes, kept
from .options import seconds as checked_timeout
from .shutdown import abandon, abandoned, sweep_everything
from .state import forever, here, process
from .sweep import Sweep

_timeout = 5.0

# Run once the exit shutdown is over.
afterwards: list[Callable[[], object]] = []


def set_exit_timeout(seconds: float | None) -> None:
    """Set how long the exit waits for calls to drain. The default is 5 seconds."""
    global _timeout
    _timeout = checked_timeout(seconds, "seconds")


def exit_timeout() -> float:
    return _timeout


def exiting() -> bool:
    """Whether the shutdown at interpreter exit has begun."""
    return process.exiting is not None


def run_exit() -> None:
    if process.exiting is not None:
        return
    try:
        process.exiting = here.thread
        _unpin_last_traceback()
        deadline = time.monotonic() + _timeout
        left = _sweep(deadline)
        # Another thread may have been destroying a handle that it made too late. From here on such
        # a handle is leaked, so a second pass is the last that anyone needs.
        process.halted = True
        left += _sweep(deadline)
        names = [repr(node.name) for node in dict.fromkeys(left) if node.fate is Fate.ABANDONED]
        if names and sys.stderr is not None:
            with suppress(OSError, ValueError):
                print(
                    f"lifeguard: still busy at exit, so not destroyed: {', '.join(names)}",
                    file=sys.stderr,
                )
    finally:
        process.halted = True
        abandon(all_nodes())
        forever.append(kept)
        log.flush()
        while afterwards:
            afterwards.pop()()


def _sweep(deadline: float) -> list[Node]:
    sweep = Sweep([], deadline)
    sweep_everything(sweep, PROCESS.children())
    left = abandoned(sweep)
    abandon(left)
    sweep.log_errors()
    if sweep.interrupt is not None:
        log.log("a destructor was interrupted", sweep.interrupt)
    return left


def _unpin_last_traceback() -> None:
    """Free a lease that Ctrl-C left in a dead frame, as it can in the Python twin."""
    if any(mine for node in all_nodes() if node.busy for _, _, mine, _, _ in node.holders()):
        error, seen = getattr(sys, "last_value", None), set()
        while error is not None and id(error) not in seen:
            seen.add(id(error))
            traceback.clear_frames(error.__traceback__)
            error = error.__context__


def _skips_atexit() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    parent_process = getattr(multiprocessing, "parent_process", None)
    if multiprocessing is None or parent_process is None or parent_process() is None:
        return False
    method = getattr(multiprocessing.current_process(), "_start_method", None)
    return bool((method or multiprocessing.get_start_method(allow_none=True)) != "spawn")


def _cover_multiprocessing_child() -> None:
    join_threads = vars(threading)["_shutdown"]

    def join_threads_then_exit() -> None:
        try:
            join_threads()
        finally:
            if _skips_atexit():
                run_exit()

    if join_threads.__module__ != __name__:
        vars(threading)["_shutdown"] = join_threads_then_exit


atexit.register(run_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=afterwards.clear)
    os.register_at_fork(after_in_child=_cover_multiprocessing_child)
    # A forkserver child may import us while it is still unpickling its target.
    if "multiprocessing.forkserver" in sys.modules or _skips_atexit():
        _cover_multiprocessing_child()
