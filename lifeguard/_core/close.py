"""Close: mark, cancel, drain, destroy.

1. **Mark** the handle and all it owns as closed. From here on the set of calls can only shrink.
2. **Cancel** those calls (`cancel.py`).
3. **Drain** and **destroy** (`sweep.py`), on this thread if it can wait. If it cannot, or stops
   waiting for any reason, the sweep is parked, and the last lease out finishes it.
"""

import sys
from functools import partial
from math import inf
from time import monotonic

from .._errors import BusyError, DestroyError
from .._gate import gate
from .._gate.terms import ABANDONED, Reentered
from .._platform.waiter import Waiter
from .cancel import Canceller
from .collector import in_collector
from .failures import Failure, awaited, is_interrupted, raise_failures, settle_failures
from .log import log
from .node import Node, owned
from .process import process
from .sweep import Sweep, is_busy, mark
from .waiting import Wait, describe, is_leased_by, stands_still


def close(
    roots: list[Node],
    cancel: bool,
    wait: bool,
    timeout: float,
    retire: bool = False,
    off_loop: bool = False,
) -> None:
    """With `retire`, what the roots own stays open until their own leases have ended.

    With `off_loop`, what is left when the wait ends is not destroyed on an event loop's thread.
    """
    sweep = queue = None
    failures: list[Failure] = []
    try:
        queue = (nodes := mark(roots, not retire))[:]
        # Mostly nothing is in the way, and the gate does it all. A timeout needs a watchdog first.
        if timeout == inf and not retire and not any(map(is_busy, nodes)):
            gate.sweep(queue, failures)
        if queue:
            sweep = Sweep(nodes, retire)
            sweep.failures = failures
            sweep.enqueue(queue)
            in_the_way = _finish(sweep, roots[0], cancel, wait, timeout, off_loop)
    except Reentered:
        return gate.postpone(partial(close, roots, cancel, False, inf, retire))
    except BaseException:
        if sweep is None:
            sweep = Sweep(mark(roots, not retire), retire)
            sweep.failures = failures
            sweep.enqueue(queue or [])
        hand_over(sweep, cancel, off_loop)
        raise
    if sweep is not None and in_the_way:
        raise BusyError(
            f"{roots[0].name!r} is still busy after {timeout:g} s. It is closed, and will be "
            f"destroyed when that ends.{in_the_way}"
        )
    if failures:
        raise_failures(failures) if wait and not in_collector() else settle_failures(failures)


def _finish(
    sweep: Sweep, root: Node, cancel: bool, wait: bool, timeout: float, off_loop: bool
) -> str:
    """See a sweep through, or hand it over. If time ran out, returns what was in the way."""
    if process.halted and _is_too_late(sweep.nodes):
        cancel = wait = False
    busy = filter(is_busy, owned(sweep.nodes)) if sweep.retiring else sweep.draining
    if not wait or in_collector() or is_leased_by(stands_still, busy):
        hand_over(sweep, cancel)
        return ""
    awaited[sweep] = sweep.failures
    canceller, waiter = Canceller(sweep.draining if cancel else []), Waiter()
    patience = Wait(f"the close of {root.name!r}", partial(describe_sweep, sweep))

    def see_through() -> str:
        while (obstacle := sweep.advance()) is not None:
            left = patience.began + timeout - monotonic()
            if is_interrupted(sweep.failures) or obstacle.is_behind(stands_still):
                break
            if left <= 0 and obstacle.remains():
                return describe_sweep(sweep) or " "
            pause = min(left, canceller.repeat())
            patience.sleep(waiter, obstacle.watched, obstacle.remains, pause)
        return ""

    in_the_way = see_through() if timeout == inf else patience.watched(see_through, timeout, sweep)
    del awaited[sweep]
    if sweep.queue:
        hand_over(sweep, cancel, off_loop)
    return in_the_way


def describe_sweep(sweep: Sweep) -> str:
    return describe(sweep.queue[:])


def hand_over(sweep: Sweep, cancel: bool, off_loop: bool = False) -> None:
    """Stop waiting, wherever a close had got to, and leave the rest to the last lease out."""
    awaited.pop(sweep, None)
    successor = sweep.successor()
    successor.off_loop = off_loop
    try:
        canceller = Canceller(successor.draining if cancel else [])
    finally:  # a hook that ended the wait may well raise again
        successor.park()
    canceller.repeat_in_background()


def close_logging_errors(nodes: list[Node], wait: bool = True, cancel: bool = False) -> None:
    """Close for a caller that has an outcome of its own to report."""
    try:
        close(nodes, cancel, wait, inf)
    except DestroyError as failure:
        for error in failure.errors:
            log(f"a destructor failed on closing {nodes[0].name!r}", error)


def _is_too_late(nodes: list[Node]) -> bool:
    """After the exit's deadline, whether a wait might be for a thread that will never run again."""
    return sys.is_finalizing() or any(node.skip == ABANDONED for node in nodes)
