"""Running users' cancel hooks.

A lease's hook is the ballot `[on_cancel]`. A canceller votes for running it and the release votes
against. If the canceller wins, the release waits until the hook has returned.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from .._gate import Hook
from .atomic import always, vote
from .collector import in_collector
from .log import log
from .parking import Lot, poke, sleep
from .state import here, process

if TYPE_CHECKING:
    from .node import Node

T = TypeVar("T")


def act_for(node: Node | None, function: Callable[[], T], *, cancelling: bool = False) -> T:
    """Call a function that may lease what `node` depends on, even if that is closed.

    With None, call one that has no such rights, even from within a hook.
    """
    before = here.acting_for, here.cancelling

    def body() -> T:
        here.acting_for, here.cancelling = node, cancelling
        return function()

    def restore() -> None:
        here.acting_for, here.cancelling = before

    return always(body, restore)


class _Run:
    def __init__(self) -> None:
        self.thread = here.thread
        self.pid = process.pid
        self.over = False
        self.lot: Lot = {}

    def end(self) -> None:
        self.over = True
        poke(self.lot)


def fire(node: Node, hooks: list[Hook]) -> None:
    """Run leases' hooks, but not those that have run or been disarmed. `node` is pinned."""
    pending = {id(hook): hook for hook in hooks if len(hook) == 1}
    if (
        node in here.hooks
    ):  # a hook has cancelled again; nesting would go as deep as there are calls
        here.hooks[node].update(pending)
        return

    def run_pending() -> None:
        try:
            here.hooks[node] = pending
            while pending:
                _fire_one(node, pending.popitem()[1])
        finally:
            here.hooks.pop(node, None)

    always(run_pending, run_pending)


def _fire_one(node: Node, hook: Hook) -> None:
    run = _Run()

    def body() -> None:
        if vote(hook, run) is run:
            hook[0]()

    try:
        always(lambda: act_for(node, body, cancelling=True), run.end)
    except Exception as error:
        log(f"on_cancel of a lease on {node.name!r} failed", error)


def disarm(hook: Hook) -> None:
    """Make sure that a lease's hook does not start, and wait if another thread is in it."""
    run: _Run | None = vote(hook, None)
    if run is None or run.thread is here.thread or run.pid != process.pid or in_collector():
        return
    while not run.over:
        sleep(run.lot, lambda: not run.over)
