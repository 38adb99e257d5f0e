"""Work that lifeguard has accepted, and that the exit therefore finishes or names.

That is a pool's tasks, submitted calls that cannot be stopped, and the calls on a node whose
graceful close has promised that they may finish. The exit waits for them while every other handle
is still open for them to use. Meanwhile they may queue more work, and nobody else may, or a daemon
thread could keep the exit waiting to the end of its timeout.
"""

from collections import Counter
from math import inf
from time import monotonic
from typing import Any, cast
from weakref import ref

from .._gate import Lease, gate
from .._gate.terms import PIN
from .._platform.stdlib import in_forked_child
from .holders import describe, is_in_the_way, stands_still
from .node import Node, silent_end
from .process import process
from .wait import UntilEach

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


def for_callbacks() -> Lease[Any]:
    """A lease on nothing, to take before the work's own ends and hold while its future is settled.

    The work's lease has to end first, since a done-callback may close the handle.
    """
    lease: Any = gate.admit(None, PIN)
    _leases[ref(lease, _leases.pop)] = None
    return cast(Lease[Any], lease)


def _held() -> list[Any]:
    leases = [weak() for weak in _leases.copy()]
    return [lease for lease in leases if lease is not None and lease._held]


def _is_accepted_work() -> bool:
    return any(lease._holder is not None and stands_still(lease._holder) for lease in _held())


class Finishing(UntilEach):
    """The exit's wait for accepted work, and for what that work queues in turn.

    Work takes its next lease before it releases the last, and yet one look can miss both:

        the exit   copies the list of leases
        a task     adds a lease for its future's callbacks, then releases its own
        the exit   finds that each lease in its copy is released

    So a look that finds nothing counts only if no lease was added meanwhile.
    """

    def __init__(self) -> None:
        timeout = inf if process.exit_due is None else process.exit_due - monotonic()
        super().__init__([], _is_unfinished, timeout)

    def is_over(self) -> bool:
        while super().is_over():
            before = _leases.copy()
            self.left = unfinished()[::-1]
            if not self.left and _leases.copy().keys() <= before.keys():
                return True
        return False

    def subject(self) -> str:
        return "the exit"

    def explain(self) -> str:
        return describe(dict.fromkeys(filter(None, map(_node_of, self.left[:]))))


def unfinished() -> list[Any]:
    """The leases and the promised nodes that the exit has yet to wait for, oldest first."""
    nodes = [node for node in gate.nodes() if node.promised and node.closed]
    return [each for each in (*_held(), *nodes) if _is_unfinished(each)]


def count_unfinished() -> tuple[Counter[str], Counter[str]]:
    """How much accepted work is still queued, and how much has begun, by what it is on."""
    queued: Counter[str] = Counter()
    begun: Counter[str] = Counter()
    for work in unfinished():
        node = _node_of(work)
        if node is None:
            begun["a future's callbacks"] += 1
        elif work is node:
            for holder, _, _ in node.leases():
                (begun if holder else queued)[repr(node.name)] += 1
        elif not (node.promised and node.closed):  # or it is counted with its node
            (begun if work._holder else queued)[repr(node.name)] += 1
    return queued, begun


def _is_unfinished(work: Any) -> bool:
    if isinstance(work, Node):
        return work.busy and not is_in_the_way(stands_still, work)
    holder = work._holder
    return work._held and not work.cancelled and (holder is None or not stands_still(holder))


def _node_of(work: Any) -> Node | None:
    node: Node | None = work if isinstance(work, Node) else work._node
    return node
