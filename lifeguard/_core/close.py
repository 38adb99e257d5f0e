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
from .cancel import Canceller
from .collector import in_collector
from .interrupts import always
from .log import log
from .node import Node
from .process import process
from .sweep import Obstacle, Sweep, awaited, mark
from .waiter import Waiter
from .waiting import Wait, Watchdog, describe, is_leased_by, stands_still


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
    sweep = in_the_way = None
    try:
        sweep = _retire(roots) if retire else Sweep(roots, mark(roots))
        busy = sweep.draining
        if process.halted and _is_too_late(sweep.nodes):
            cancel = wait = False
        canceller = Canceller(busy) if cancel and busy else None
        if not wait or in_collector() or (busy and is_leased_by(stands_still, busy)):
            sweep.park()
            if canceller is not None:
                canceller.repeat_in_background()
            return
        sweep.errors = []
        awaited[sweep] = None
        obstacle = sweep.advance() if timeout == inf else _WAIT
        if obstacle is not None:
            obstacle = _wait(sweep, canceller, timeout)
        if obstacle is None:
            del awaited[sweep]
        else:
            if not (sweep.interrupt or obstacle.is_behind(stands_still)):
                in_the_way = describe([*sweep.nodes, *sweep.reached])
            hand_over(sweep, roots, cancel, retire, off_loop)
    except Reentered:
        return gate.postpone(partial(close, roots, cancel, False, inf, retire))
    except BaseException:
        hand_over(sweep, roots, cancel, retire, off_loop)
        raise
    if sweep.interrupt is not None:
        sweep.log_errors()
        sweep.raise_interrupt()
    if in_the_way is not None:
        raise BusyError(
            f"{roots[0].name!r} is still busy after {timeout:g} s. It is closed, and will be "
            f"destroyed when that ends.{in_the_way}"
        )
    if sweep.errors:
        failures = "; ".join(f"{node.name!r}: {error!r}" for node, error in sweep.errors)
        errors = [error for _, error in sweep.errors]
        raise DestroyError(f"failed to destroy {failures}", errors) from errors[0]


_WAIT = Obstacle(None, None, bool)  # type: ignore[arg-type]


def close_logging_errors(nodes: list[Node], wait: bool = True) -> None:
    """Close for a caller that has an outcome of its own to report."""
    try:
        close(nodes, False, wait, inf)
    except DestroyError as failure:
        for error in failure.errors:
            log(f"a destructor failed on closing {nodes[0].name!r}", error)


def _retire(roots: list[Node]) -> Sweep:
    sweep = Sweep(roots, mark(roots, with_owned=False))
    if not sweep.draining:
        return Sweep(roots, mark(roots))
    sweep.retiring = True
    return sweep


def _is_too_late(nodes: list[Node]) -> bool:
    """After the exit's deadline, whether a wait might be for a thread that will never run again."""
    return sys.is_finalizing() or any(node.skip == ABANDONED for node in nodes)


def _wait(sweep: Sweep, canceller: Canceller | None, timeout: float) -> Obstacle | None:
    """See a sweep through, or return the obstacle at which the caller has to stop."""
    wait, waiter = wait_of(sweep, f"the close of {sweep.roots[0].name!r}"), Waiter()

    def see_through() -> Obstacle | None:
        while (obstacle := sweep.advance()) is not None:
            left = wait.began + timeout - monotonic()
            if sweep.interrupt or obstacle.is_behind(stands_still):
                return obstacle
            if left <= 0 and obstacle.remains():
                return obstacle
            pause = left if canceller is None else min(left, canceller.repeat())
            wait.sleep(waiter, obstacle.watched, obstacle.remains, pause)
        return None

    if timeout == inf or not has_destructors(sweep):
        return see_through()
    return always(see_through, Watchdog(wait, timeout, lambda: sweep.queue[-1:]).stop)


def wait_of(sweep: Sweep, subject: str) -> Wait:
    return Wait(subject, lambda: describe([*sweep.nodes, *list(sweep.reached)]))


def has_destructors(sweep: Sweep) -> bool:
    return any(node.destroy is not None or node.needs for node in sweep.nodes)


def hand_over(
    sweep: Sweep | None,
    roots: list[Node],
    cancel: bool,
    retire: bool = False,
    off_loop: bool = False,
) -> None:
    """Stop waiting, wherever a close had got to, and leave the rest to the last lease out."""
    if sweep is None:
        successor = _retire(roots) if retire else Sweep(roots, mark(roots))
    else:
        awaited.pop(sweep, None)
        successor = sweep.successor()
        if hasattr(sweep, "errors"):
            sweep.log_errors()
    if cancel:
        Canceller(successor.draining).repeat_in_background()
    successor.off_loop = off_loop
    successor.park()
