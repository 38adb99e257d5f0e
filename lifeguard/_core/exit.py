"""The shutdown at interpreter exit.

CPython joins the non-daemon threads, runs atexit hooks, and then freezes each daemon thread the
next time it wants the interpreter, without running its `finally` blocks. So an atexit hook is the
last moment at which a call can be drained, and nothing may be destroyed after it.

The exit first keeps the promise of each graceful close, while all else is still open for those
calls to use. Then it shuts down. Both come under the one timeout, but the shutdown always has a
moment in which the calls that it cancels can end.

A multiprocessing child that was forked ends with `os._exit`, and skips or clears inherited atexit
hooks. The last thing that it does on every version is `threading._shutdown()`, which joins its
non-daemon threads; so in a child we wrap that. Hooks that run earlier would have to do the joining
themselves, and would hang on a thread that waits for the main one.
"""

import atexit
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from .._gate import gate
from .._gate.terms import ABANDONED, OWNED
from .._platform.stdlib import after_joining_threads, in_forked_child, multiprocessing_start_method
from .._platform.threads import threads
from . import log
from .arguments import seconds as checked_timeout
from .close import Idle
from .failures import log_failures
from .holders import is_in_the_way, stands_still
from .node import Node
from .process import process
from .shutdown import everything, sweep_sparing
from .sweep import Sweep

_MOMENT = 1.0  # seconds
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
    return process.exit_due is not None


def run_exit() -> None:
    if exiting():
        return
    try:
        process.exit_due = time.monotonic() + _timeout
        _free_last_traceback()
        promised = [node for node in gate.nodes() if node.promised]
        Idle("the exit", promised, _has_other_calls, _timeout).block()
        deadline = max(process.exit_due, time.monotonic() + min(_MOMENT, _timeout))
        process.exit_due, process.exiting = deadline, gate.current_holder()
        left = _sweep(deadline)
        # Another thread may have been destroying a handle that it made too late. From here on such
        # a handle is leaked, so a second pass is the last that anyone needs.
        process.halted = True
        left += _sweep(deadline)
        names = [repr(node.name) for node in dict.fromkeys(left) if node.skip == ABANDONED]
        if names and sys.stderr is not None:
            with suppress(OSError, ValueError):
                print(
                    f"lifeguard: still busy at exit, so not destroyed: {', '.join(names)}",
                    file=sys.stderr,
                )
    finally:
        process.exiting, process.halted = gate.current_holder(), True
        for node in gate.nodes():
            gate.abandon(node)
        log.flush()
        while afterwards:
            afterwards.pop()()
        threads.finish_starting(_MOMENT)


def _has_other_calls(node: Node) -> bool:
    return node.closed and node.busy and not is_in_the_way(stands_still, node)


def _sweep(deadline: float) -> list[Node]:
    sweep = Sweep(everything(), OWNED, [])
    left = sweep_sparing(sweep, deadline - time.monotonic())
    for node in left:
        gate.abandon(node)
    if (interrupt := log_failures(sweep.failures)) is not None:
        log.log("a destructor was interrupted", interrupt)
    return left


def _free_last_traceback() -> None:
    """Free a lease that Ctrl-C left in a dead frame, as it can in the Python twin."""
    if any(node.busy and is_in_the_way(stands_still, node) for node in gate.nodes()):
        error, seen = getattr(sys, "last_value", None), set()
        while error is not None and id(error) not in seen:
            seen.add(id(error))
            traceback.clear_frames(error.__traceback__)
            error = error.__context__


def _skips_atexit() -> bool:
    return multiprocessing_start_method() not in (None, "spawn")


def _cover_multiprocessing_child() -> None:
    afterwards.clear()
    after_joining_threads(lambda: _skips_atexit() and run_exit())  # type: ignore[func-returns-value]


atexit.register(run_exit)
in_forked_child(_cover_multiprocessing_child)
# A forkserver child may import us while it is still unpickling its target.
if "multiprocessing.forkserver" in sys.modules or _skips_atexit():
    _cover_multiprocessing_child()
