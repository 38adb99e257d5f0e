"""Close: mark, cancel, drain, destroy.

1. **Mark** the handle and all it owns as closed. From here on the set of calls can only shrink.
2. **Cancel** those calls (`cancel.py`).
3. **Drain** and **destroy** (`sweep.py`), on this thread if it can wait. If it cannot, or stops
   waiting for any reason, the sweep is left parked, and the last lease out finishes it.
"""

import sys
import time
from collections.abc import Sequence
from math import inf
from operator import attrgetter

from .._errors import BusyError, DestroyError
from .aside import run_aside
from .busy import describe_holders
from .cancel import Canceller
from .collector import in_collector
from .log import log
from .node import Fate, Node, owned
from .parking import sleep
from .state import process
from .sweep import Obstacle, Sweep, awaited, by_age, settle

_is_busy = attrgetter("busy")


def mark(roots: Sequence[Node]) -> list[Node]:
    """Close these nodes and all that they own. Returns them all, oldest first."""
    nodes = list(roots)
    # Children first, so that whoever sees an owner closed is refused by its children too.
    if len(nodes) != 1 or nodes[0].holds:
        for node in reversed(owned(roots)):
            node.close()
    # Then again, closing each before listing its children. A new child does the opposite (it links
    # itself, then looks whether its owner is closed), so none is missed.
    for node in nodes:
        node.close()
        if node.holds:
            nodes += node.children()
    if len(nodes) > 1:
        nodes.sort(key=by_age)
    if process.observer is not None:
        process.observer.closed(nodes)
    return nodes


def close(roots: Sequence[Node], cancel: bool, wait: bool, timeout: float) -> None:
    sweep = holders = None
    try:
        nodes = mark(roots)
        busy = list(filter(_is_busy, nodes))
        if process.halted and _is_too_late(nodes):
            cancel = wait = False
        canceller = Canceller(busy) if cancel and busy else None
        if not wait or in_collector() or (busy and _is_leased_here(busy)):
            settle(nodes)
            if canceller is not None:
                canceller.repeat_in_background()
            return
        deadline = time.monotonic() + timeout
        sweep = Sweep(nodes, deadline)
        awaited[sweep] = None
        if sweep.shortcut() or (obstacle := _wait(sweep, canceller, deadline)) is None:
            del awaited[sweep]
        else:
            if time.monotonic() >= deadline and not obstacle.is_mine():
                holders = describe_holders(sweep.nodes + sweep.reached)
            hand_over(sweep, roots, cancel)
    except BaseException:
        hand_over(sweep, roots, cancel)
        raise
    if sweep.interrupt is not None:
        sweep.log_errors()
        sweep.raise_interrupt()
    if holders is not None:
        raise BusyError(
            f"{roots[0].name!r} is still busy after {timeout:g} s. It is closed, and will be "
            f"destroyed when that ends.{holders}"
        )
    if sweep.errors:
        failures = "; ".join(f"{node.name!r}: {error!r}" for node, error in sweep.errors)
        errors = [error for _, error in sweep.errors]
        raise DestroyError(f"failed to destroy {failures}", errors) from errors[0]


def close_logging_errors(node: Node, wait: bool = True) -> None:
    """Close for a caller that has an outcome of its own to report."""
    try:
        close([node], cancel=False, wait=wait, timeout=inf)
    except DestroyError as failure:
        for error in failure.errors:
            log(f"a destructor failed on closing {node.name!r}", error)


def _is_too_late(nodes: list[Node]) -> bool:
    """After the exit's deadline, whether a wait might be for a thread that will never run again."""
    return sys.is_finalizing() or any(node.fate is Fate.ABANDONED for node in nodes)


def _is_leased_here(nodes: list[Node]) -> bool:
    return any(mine for node in nodes for _, _, mine, _, _ in node.holders())


def _wait(sweep: Sweep, canceller: Canceller | None, deadline: float) -> Obstacle | None:
    """See a sweep through, or return the obstacle at which this thread has to stop."""
    for obstacle in sweep.steps():
        left = deadline - time.monotonic()
        if sweep.interrupt or obstacle.is_mine() or (left <= 0 and obstacle.remains()):
            return obstacle
        pause = left if canceller is None else min(left, canceller.repeat())
        sleep(obstacle.lot, obstacle.remains, pause)
    return None


def hand_over(sweep: Sweep | None, roots: Sequence[Node], cancel: bool) -> None:
    """Stop waiting, wherever a close had got to, and leave the rest to the last lease out."""
    nodes = mark(roots)
    if sweep is not None:
        awaited.pop(sweep, None)
        sweep.log_errors()
    if cancel:
        Canceller([node for node in nodes if node.busy]).repeat_in_background()
    settle(nodes if sweep is None else sorted({*nodes, *sweep.remainder()}, key=by_age))


async def aclose(roots: Sequence[Node], cancel: bool, timeout: float) -> None:
    """Mark here, then do everything that runs a user's code on another thread."""
    import asyncio

    task = asyncio.current_task()
    wait = not any(is_held_by(task, node) for node in mark(roots))
    await run_aside(lambda: close(roots, cancel, wait, timeout))


def is_held_by(task: object, node: Node) -> bool:
    """Whether a task has a lease on a node, or holds its Lock."""
    lock = node.options.lock
    if lock is not None and any(ticket.task_id == id(task) for ticket in lock._granted()):
        return True
    return bool(node.busy) and any(holder is task for _, holder, _, _, _ in node.holders())
