"""Running one destructor, exactly once."""

from collections.abc import Callable
from typing import TypeAlias

from .atomic import vote
from .fork import notice_fork
from .node import DONE, LIVE, SPENT, Fate, Node, claims, kept, lots
from .options import PLAIN, Options, Status
from .parking import poke
from .state import here, process

Report: TypeAlias = Callable[[Node, BaseException], object]

_REUSED = Options(reuse=True)


def try_destroy(node: Node, report: Report) -> None:
    """Destroy a closed node, unless it has a lease, a hold or another claim."""
    if process.forks:
        notice_fork()
    claim: list[object] = [here.thread]
    try:
        # Leases before holds: a hold is added before the pin that guards it is released.
        if (
            claims.setdefault(node, claim) is claim
            and not (node.busy or node.holds or node.fate is Fate.ABANDONED)
            and vote(claim, True)
        ):
            if node.stage == LIVE:
                _call_destructor(node, report)
            if node.options.status is not None:
                _free(node, node.options.status, report)
            _let_go(node)
        withdraw(node, claim)
    except BaseException:
        withdraw(node, claim)
        raise


def withdraw(node: Node, claim: list[object]) -> None:
    """Remove a claim, if it was the one that got in."""
    if claims.get(node) is claim:
        del claims[node]
    if lots:
        poke_node(node)


def poke_node(node: Node) -> None:
    """Poke a node's lot, and clear it away if that is for the last time."""
    is_done = node.stage == DONE
    poke(lots.get(node))
    if is_done:
        lots.pop(node, None)


def _call_destructor(node: Node, report: Report) -> None:
    # Each record of a call shares a line with the call. CPython delivers no asynchronous exception
    # between a store and the next call, and a tracer cannot come between them either.
    destroy, status = node.destroy, node.options.status
    try:
        if destroy is None:
            node.stage = SPENT
        elif status is None:
            node.stage = SPENT; destroy(node.value)  # noqa: E702  # fmt: skip
        else:
            node.stage = SPENT; destroy(node.value, status.value)  # noqa: E702  # fmt: skip
            status.kind._check(status.value)
    except BaseException as error:
        if node.stage == LIVE:
            raise
        report(node, error)


def _free(node: Node, status: Status, report: Report) -> None:
    try:
        if not status.freed:
            status.freed = True; status.kind._destroy(status.value)  # noqa: E702  # fmt: skip
    except BaseException as error:
        if not status.freed:
            raise
        report(node, error)


def _let_go(node: Node) -> None:
    node.value = node.destroy = node.ref = None
    node.options = _REUSED if node.options.reuse else PLAIN
    if kept:
        kept.pop(node, None)
    owner = node.owner
    if owner.is_scope and (ref := owner.ref) is not None and (scope := ref()) is not None:
        scope._owned.pop(node, None)
    node.stage = DONE
