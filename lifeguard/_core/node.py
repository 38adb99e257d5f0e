"""The record behind a handle, and the rules for leasing it.

Two things keep a node from being destroyed:

- **Leases**, counted by the gate. A call is a user's lease. A pin is a short one of our own, taken
  even on a closed node and never cancelled.
- **Holds**: the nodes that it owns or that need it. A share is a node with no destructor that needs
  its resource. A hold is only ever added under a pin.

Every unfinished node is among its owner's holds, so `PROCESS` reaches them all and the collector
never takes one. A node's serial is higher than those of its owner and needs: newest first is an
order that respects every edge.

To destroy a node, a thread puts a **claim** in `claims`, finds no lease and no hold, and votes for
the claim. Whoever adds a pin then votes against any claim that it finds (`is_taken`). So either the
claim fails, or the pin learns that it came too late.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import Any, ClassVar, NoReturn

from .._errors import ClosedError, ForkedError
from .._gate import Gate, Hook, Lease
from .atomic import vote
from .collector import as_collector
from .hooks import disarm, fire
from .lock import Lock, Ticket
from .options import PLAIN, Options
from .parking import Lot, poke
from .state import here, process

# A node's stage. SPENT: its destructor has been called. DONE: its value has been let go.
LIVE, SPENT, DONE = range(3)


class Fate(Enum):
    """Why a node's destructor will never run."""

    DETACHED = "detached"
    INHERITED = "inherited"  # through fork, while open
    CLOSED_IN_PARENT = "closed in parent"  # likewise, while closed but not yet destroyed
    ABANDONED = "abandoned"  # such a node also keeps its holds on others, for good


# What few nodes have at any one time. `setdefault` makes each entry exactly once.
claims: dict[Node, list[Any]] = {}  # ballots: the claiming thread, votes, and what `keep` adds
lots: dict[Node, Lot] = {}  # poked when a closed node drains, and when a claim is withdrawn
kept: dict[Node, dict[object, list[Any]]] = {}  # see `keep.py`

_serials = itertools.count()


class Node(Gate):
    __slots__ = (
        "destroy",
        "fate",
        "holds",
        "label",
        "needs",
        "options",
        "owner",
        "ref",
        "serial",
        "stage",
        "trace",
    )

    is_scope: ClassVar[bool] = False
    is_share: ClassVar[bool] = False
    serves_all: ClassVar[bool] = False  # any destructor or hook may lease it until it is destroyed

    def __init__(
        self,
        value: Any,
        destroy: Callable[..., object] | None,
        label: str | type,
        owner: Node,
        needs: tuple[Node, ...],
        options: Options,
    ) -> None:
        self.destroy = destroy
        self.label = label  # the name, or the type to make one from
        self.owner = owner
        self.needs = needs
        self.options = options
        self.serial = next(_serials)
        self.holds: dict[Node, None] = {}
        self.stage = LIVE
        self.fate: Fate | None = None
        self.ref: weakref.ref[Any] | None = None  # to the handle
        self.trace: Any = None  # an audit's record; `closed_at` on it is text, or None

    @property
    def name(self) -> str:
        label = self.label
        return label if isinstance(label, str) else f"{label.__name__}#{self.serial}"

    @property
    def resource(self) -> Node:
        """The node that has the destructor."""
        return self.needs[0] if self.is_share else self

    @property
    def is_parents(self) -> bool:
        return self.fate is Fate.INHERITED or self.fate is Fate.CLOSED_IN_PARENT

    @property
    def is_invalid(self) -> bool:
        """Whether a fork has made the resource unusable."""
        return self.fate is not None and self.is_parents and not self.options.reuse

    def calls(self) -> int:
        return sum(is_call for _, _, _, is_call, _ in self.holders()) if self.busy else 0

    def children(self) -> list[Node]:
        return [node for node in list(self.holds) if node.owner is self]

    def pin(self) -> Lease[Any]:
        """Take a pin, to use in `with`. It protects nothing unless `is_taken()` is then false."""
        return self.admit(None, None, False)

    def is_taken(self) -> bool:
        """Having just added a lease or a pin: whether it came too late."""
        claim = claims.get(self)
        return (claim is not None and vote(claim, False)) or self.stage != LIVE

    def refusal(self, subject: str = "") -> BaseException:
        """The error for whoever finds this node closed."""
        if is_cut_off():
            return SystemExit()
        if self.is_invalid and self.fate is Fate.INHERITED:
            return ForkedError(
                f"{subject}{self.name!r} was inherited through fork; make a new one in this "
                'process, or pass after_fork="reuse" if the resource is safe to share'
            )
        state = "detached" if self.resource.fate is Fate.DETACHED else "closed"
        closed_at = self.trace and self.trace.closed_at
        where = f"; it was closed at {closed_at}" if closed_at else ""
        return ClosedError(f"{subject}{self.name!r} is {state}{where}")

    # What the gate asks for; `_gate/_python.py` says when.

    def _lease_slowly(
        self, handle: Any, on_cancel: Callable[[], object] | None, handoff: bool
    ) -> Lease[Any]:
        actors = [] if handoff else acting()  # queued work would outlive the hook that queued it
        exempt = bool(actors) and (self.serves_all or self in above(actors))

        def refused() -> bool:
            return self.closed and not exempt

        if not (self.is_invalid or refused()):
            handle = False if self.closed and exempt else handle
            return self._let_in(handle, on_cancel, handoff, refused, None)
        raise self.refusal()

    def _branch(
        self, lease: Lease[Any], on_cancel: Callable[[], object] | None, handoff: bool
    ) -> Lease[Any]:
        if self.is_invalid:
            raise self.refusal()
        return self._let_in(lease._handle, on_cancel, handoff, lambda: not lease._held, lease)

    def _let_in(
        self,
        handle: Any,
        on_cancel: Callable[[], object] | None,
        handoff: bool,
        refused: Callable[[], bool],
        trunk: Lease[Any] | None,
    ) -> Lease[Any]:
        # The lock comes first, so that a close never waits for a lease that waits for the lock.
        # A branch locks when entered: its trunk's thread would hold the lock against it.
        lock = None if handoff or trunk else self._lock_to_take()
        ticket = None if lock is None else Ticket(lock)
        lease = None
        try:
            if not refused() and (ticket is None or ticket.wait(unless=refused)):
                lease = self.admit(handle, on_cancel, handoff)
                lease._ticket = ticket
                if not (self.is_taken() or refused()):
                    if not handoff and (on_use := self.options.on_use) is not None:
                        on_use()
                    if process.observer is not None:
                        lease._note = process.observer.leased(self)
                    if trunk is not None and trunk.cancelled:
                        lease.cancel()
                    return lease
            _give_back(lease, ticket)
        except BaseException:
            _give_back(lease, ticket)
            raise
        if trunk is not None:
            self._lapsed()
        raise self.refusal()

    def _lock_to_take(self) -> Lock | None:
        """A cancel hook does without a lock that the call it is to interrupt may hold."""
        lock, actor = self.options.lock, here.acting_for
        if lock is None or actor is None or not here.cancelling:
            return lock
        return None if any(node.options.lock is lock for node in above([actor])) else lock

    def _entering(self, lease: Lease[Any]) -> None:
        if lease._handle is None:  # a pin, or released
            return
        if self.is_invalid:
            raise self.refusal()
        if (on_use := self.options.on_use) is not None:
            on_use()
        lock, ticket = self._lock_to_take(), lease._ticket
        if lock is None or (ticket and ticket.thread is here.thread):
            return
        if ticket is not None:
            ticket.release()
        lease._ticket = ticket = Ticket(lock)
        ticket.wait(unless=lambda: not lease._held)
        if not lease._held:  # another thread released it, perhaps before it had this ticket
            ticket.release()
            self._lapsed()

    def _ended(self, hook: Hook | None, ticket: Ticket | None) -> None:
        if hook:  # the collector empties the hook of a lease that it takes
            disarm(hook)
        if ticket is not None:
            ticket.release()
        if self.closed and not self.busy:
            poke(lots.get(self))

    def _as_collector(self, function: Callable[..., object], *args: Any) -> None:
        as_collector(function, *args)

    def _fire(self, hooks: list[Hook]) -> None:
        with self.pin():
            if not self.is_taken():
                fire(self, hooks)

    def _cut_off(self) -> None:
        if is_cut_off():
            raise SystemExit

    def _lapsed(self) -> NoReturn:
        if self.is_invalid or is_cut_off():
            raise self.refusal()
        raise ClosedError(f"this lease on {self.name!r} has been released")


class ScopeNode(Node):
    __slots__ = ()
    is_scope = True


class ShareNode(Node):
    __slots__ = ()
    is_share = True


# The owner of every handle that has no other. It is never closed.
PROCESS = Node(None, None, "process", None, (), PLAIN)  # type: ignore[arg-type]


def _give_back(lease: Lease[Any] | None, ticket: Ticket | None) -> None:
    if lease is not None:
        lease.release()
    if ticket is not None:
        ticket.release()


def acting() -> list[Node]:
    """The nodes whose destructor, status function or cancel hook this thread is in."""
    nodes = [node for node in list(claims) if claims.get(node, [None])[0] is here.thread]
    return nodes if here.acting_for is None else [*nodes, here.acting_for]


def is_cut_off() -> bool:
    """Whether the process is exiting, and this thread has no part in that."""
    return process.exiting not in (None, here.thread) and not acting()


def _reach(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    seen = dict.fromkeys(start)
    queue = list(seen)
    for node in queue:
        yield node
        for other in step(node):
            if other not in seen and other is not PROCESS:
                seen[other] = None
                queue.append(other)


def above(nodes: Iterable[Node]) -> Iterator[Node]:
    """These nodes and all that they depend on, nearest first."""
    return _reach(nodes, lambda node: (node.owner, *node.needs))


def below(nodes: Iterable[Node]) -> Iterator[Node]:
    """These nodes and all that depend on them."""
    return _reach(nodes, lambda node: list(node.holds))


def owned(roots: Iterable[Node]) -> list[Node]:
    """These nodes and all that they own, each after its owner."""
    nodes = list(roots)
    for node in nodes:
        if node.holds:
            nodes += node.children()
    return nodes


def all_nodes() -> list[Node]:
    return owned(PROCESS.children())
