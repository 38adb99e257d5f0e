"""Work that lifeguard has accepted, and that the exit therefore finishes or names.

That is a pool's tasks, submitted calls that cannot be stopped, and the calls on a node whose
graceful close has promised that they may finish. The exit waits for them while every other handle
is still open for them to use. Meanwhile they may queue more work, and nobody else may, or a daemon
thread could keep the exit waiting to the end of its timeout.
"""

from collections import Counter
from math import inf
from time import monotonic
from typing import Any
from weakref import ref

from .._gate import Lease, gate
from .._platform.stdlib import in_forked_child
from .holders import describe, is_in_the_way, stands_still
from .node import Node, silent_end
from .process import process
from .wait import Wait

_leases: dict[ref[Lease[Any]], None] = {}
in_forked_child(_leases.clear)


def accept(lease: Lease[Any]) -> None:
    """Have the exit wait for the work that this lease stands for.

    The exit sets `exit_due` and then reads the leases, and we add one and then read `exit_due`. So
    work that the exit does not see is refused here.
    """
    key = ref(lease, _leases.pop)
    _leases[key] = None
    if process.exit_due is not None and process.exiting is None and not _is_accepted_work():
        raise silent_end()


def _held() -> list[Any]:
    leases = [weak() for weak in _leases.copy()]
    return [lease for lease in leases if lease is not None and lease._held]


def _is_accepted_work() -> bool:
    return any(lease._holder is not None and stands_still(lease._holder) for lease in _held())


class Finishing(Wait):
    """The exit's wait for accepted work. It just ends when the exit's time is up."""

    def __init__(self) -> None:
        super().__init__(inf if process.exit_due is None else process.exit_due - monotonic())
        self._left: list[Any] = []  # leases and nodes

    def is_over(self) -> bool:
        while self._left or self._look_again():
            self.watch(self._left[-1])
            if _is_unfinished(self._left[-1]):
                return False
            self._left.pop()
        return True

    def _look_again(self) -> bool:
        self._left = unfinished()[::-1]
        return bool(self._left)

    def subject(self) -> str:
        return "the exit"

    def explain(self) -> str:
        return describe(dict.fromkeys(map(_node_of, self._left[:])))

    def timeout_error(self) -> None:
        return None


def unfinished() -> list[Any]:
    """The leases and the promised nodes that the exit has yet to wait for, oldest first."""
    nodes = [node for node in gate.nodes() if node.promised and node.closed]
    return [each for each in (*_held(), *nodes) if _is_unfinished(each)]


def not_started() -> Counter[str]:
    """How much accepted work is still queued, by its handle's name."""
    nodes = dict.fromkeys(map(_node_of, unfinished()))
    return Counter(node.name for node in nodes for holder, _, _ in node.leases() if holder is None)


def _is_unfinished(work: Any) -> bool:
    if isinstance(work, Node):
        return work.busy and not is_in_the_way(stands_still, work)
    holder = work._holder
    return work._held and not work.cancelled and (holder is None or not stands_still(holder))


def _node_of(work: Any) -> Node:
    node: Node = work if isinstance(work, Node) else work._node
    return node
