"""The shutdown at interpreter exit. What lifeguard accepted is finished, or named on stderr.

CPython joins the non-daemon threads, runs atexit hooks, and then freezes each daemon thread the
next time it wants the interpreter, without running its `finally` blocks. So an atexit hook is the
last moment at which a call can be drained. It has four stages, under one timeout:

1. Finish the accepted work (`accepted.py`), while every handle is still open.
2. Shut down. Even if the time is up, the calls that this cancels have a moment in which to end.
3. Shut down again. Another thread may have been destroying a handle that it made too late. From now
   on such a handle is leaked, so this pass is the last that anyone needs.
4. Leave to each live view what only it keeps (`teardown.py`), and abandon the rest.

Ctrl-C ends the waiting, and the stages go on.

A multiprocessing child that was forked ends with `os._exit`, and skips or clears inherited atexit
hooks. The last thing that it does on every version is `threading._shutdown()`, which joins its
non-daemon threads; so in a child we wrap that. Hooks that run earlier would have to do the joining
themselves, and would hang on a thread that waits for the main one.
"""

import atexit
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic

from .._gate import gate
from .._gate.terms import ABANDONED, OWNED
from .._platform.backstop import backstop
from .._platform.interrupts import work_off
from .._platform.stdlib import after_joining_threads, in_forked_child, multiprocessing_start_method
from .._platform.threads import threads
from . import log
from .accepted import Finishing, count_unfinished
from .arguments import seconds as checked_timeout
from .failures import log_failures
from .holders import is_in_the_way, stands_still
from .node import Node
from .process import process
from .shutdown import everything, sweep_sparing
from .sweep import Sweep
from .teardown import leave_to_views, let_views_go, stand_in_for_teardown

_USUAL_TIMEOUT = 5.0  # seconds, like the next three
_MOMENT = 1.0
_FOR_VIEWS = 0.25
_FOR_DESTRUCTORS = 2.9  # after a signal, beyond the timeout

_timeout = _USUAL_TIMEOUT

# Run once the exit shutdown is over, last first.
afterwards: list[Callable[[], object]] = []


def set_exit_timeout(seconds: float | None) -> None:
    """Set how long the exit waits for calls to drain. The default is 5 seconds."""
    global _timeout
    _timeout = checked_timeout(seconds, "seconds")
    if backstop is not None:
        backstop.set_patience(time_to_die() + _FOR_DESTRUCTORS)


def time_to_die() -> float:
    """The timeout after a signal, when there has to be one."""
    return _USUAL_TIMEOUT if _timeout == inf else _timeout


def exiting() -> bool:
    """Whether the shutdown at interpreter exit has begun."""
    return process.exit_due is not None


def run_exit(timeout: float | None = None) -> None:
    if exiting():
        return
    left: list[Node] = []
    stages: list[Callable[[], object]] = [
        _finish_accepted,
        partial(_shut_down, left),
        partial(_shut_down_again, left),
        partial(_abandon_the_rest, left),
        _run_afterwards,
    ]
    process.exit_due = monotonic() + (_timeout if timeout is None else timeout)
    work_off(stages[::-1], _run_stage)


def _run_stage(stage: Callable[[], object]) -> None:
    try:
        stage()
    except BaseException:
        process.exit_due = 0.0
        raise


def _finish_accepted() -> None:
    _free_last_traceback()
    Finishing().block()
    for fate, counts in zip(("not run", "cancelled"), count_unfinished(), strict=True):
        _say(f"out of time at exit, so {fate}", [f"{n} on {name}" for name, n in counts.items()])
    assert process.exit_due is not None
    process.exit_due = max(process.exit_due, monotonic() + min(_MOMENT, _timeout))


def _shut_down(left: list[Node]) -> None:
    assert process.exit_due is not None
    process.exiting = gate.current_holder()
    sweep = Sweep(everything(), OWNED, [])
    try:
        left += sweep_sparing(sweep, process.exit_due - monotonic(), stands_still, with_help=True)
    finally:
        interrupt = log_failures(sweep.failures)
    if interrupt is not None:
        log.log("a destructor was interrupted", interrupt)
    for node in left:
        gate.abandon(node)


def _shut_down_again(left: list[Node]) -> None:
    let_views_go(min(_FOR_VIEWS, _timeout))
    process.halted = True
    _shut_down(left)


def _abandon_the_rest(left: list[Node]) -> None:
    process.exiting, process.halted = gate.current_holder(), True
    nodes = gate.nodes()
    lost = leave_to_views(nodes)
    for node in nodes:
        gate.abandon(node)
    busy = [node for node in dict.fromkeys(left) if node.skip == ABANDONED]
    _say("still busy at exit, so not destroyed", [repr(node.name) for node in busy])
    _say("kept by a view at exit, so not destroyed", [repr(node.name) for node in lost])


def _run_afterwards() -> None:
    log.flush()
    while afterwards:
        afterwards.pop()()
    threads.finish_starting(_MOMENT)


def _say(what: str, names: list[str]) -> None:
    if names and sys.stderr is not None:
        with suppress(OSError, RuntimeError, ValueError):
            print(f"lifeguard: {what}: {', '.join(names)}", file=sys.stderr)


def skip_teardown() -> None:
    """For a process that is about to end with no teardown, and to run none of the user's code."""
    stand_in_for_teardown()
    for stream in sys.stdout, sys.stderr:
        with suppress(AttributeError, OSError, RuntimeError, ValueError):
            stream.flush()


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


def _end_multiprocessing_child() -> None:
    if _skips_atexit():
        run_exit()
        skip_teardown()


def _cover_multiprocessing_child() -> None:
    afterwards.clear()
    after_joining_threads(_end_multiprocessing_child)


set_exit_timeout(_USUAL_TIMEOUT)
atexit.register(run_exit)
in_forked_child(_cover_multiprocessing_child)
# A forkserver child may import us while it is still unpickling its target.
if "multiprocessing.forkserver" in sys.modules or _skips_atexit():
    _cover_multiprocessing_child()
