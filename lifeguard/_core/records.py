"""What an observer, such as the audit, may know about handles.

Only the gate and the core touch a node. An observer gets a `Record` of it, which can read the node
but cannot close it or lease it. A record does not keep the handle from being collected.

Nothing here blocks. A record is no snapshot: each property reads the node as it is at that moment.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from .._gate import gate
from .._gate.holder import Holder
from .._gate.terms import CALL, DONE, INHERITED
from .._platform.loops import current_task
from .node import Node, above, by_age
from .process import process

__all__ = [
    "Holder",
    "LeaseRecord",
    "Observer",
    "Record",
    "Subscription",
    "Trace",
    "current_holder",
    "current_task",
    "live_records",
    "who",
    "with_dependencies",
]

current_holder: Callable[[], Holder] = gate.current_holder


class LeaseRecord(NamedTuple):
    holder: Holder | None  # None for queued work
    is_call: bool  # a user's, rather than a callback's, a destructor's or one of lifeguard's own
    note: Any  # what `Observer.leased` returned, or None


class Record:
    """One handle, which may have been collected. Two records of the same handle are equal."""

    __slots__ = ("_node", "id")

    def __init__(self, node: Node) -> None:
        self._node = node
        self.id: int = node.serial  # unique in this process, and larger for a newer handle

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and other.id == self.id

    def __hash__(self) -> int:
        return self.id

    @property
    def name(self) -> str:
        return self._node.name

    @property
    def is_share(self) -> bool:
        return self._node.is_share

    @property
    def leaks_at_exit(self) -> bool:
        """Whether it was made with `at_exit="leak"`."""
        return self._node.options.leak

    @property
    def is_closed(self) -> bool:
        return self._node.closed

    @property
    def is_done(self) -> bool:
        """Whether it is closed, and has nothing left to wait for or to destroy."""
        return self._node.state == DONE

    @property
    def is_inherited(self) -> bool:
        """Whether it was made before this process was forked."""
        return self._node.skip == INHERITED

    @property
    def is_in_use(self) -> bool:
        """Whether it is leased, and no fork has made it unusable."""
        return self._node.busy and not self._node.is_invalid

    @property
    def owner(self) -> Record | None:
        owner = self._node.owner
        return None if owner is None else Record(owner)

    def needs(self) -> list[Record]:
        return [Record(node) for node in self._node.needs]

    def dependencies(self) -> list[Record]:
        """Its owner and its needs."""
        return [Record(node) for node in self._node.edges()]

    def dependants(self) -> list[Record]:
        """Its children, its shares, and what needs it."""
        return [Record(node) for node in self._node.dependants()]

    def leases(self) -> list[LeaseRecord]:
        leases = self._node.leases()
        return [LeaseRecord(holder, role == CALL, note) for holder, role, note in leases]

    def calls(self) -> list[tuple[Holder | None, float | None]]:
        """The holder of each call and, if that is known, when it began by `time.monotonic()`."""
        lease_times = self._node.options.lease_times
        if lease_times is not None:
            return [*lease_times()]
        return [(lease.holder, None) for lease in self.leases() if lease.is_call]

    @property
    def trace(self) -> Any:
        """The observer's own `Trace`, or None. It is the one thing that an observer may set."""
        return self._node.trace

    @trace.setter
    def trace(self, trace: Trace) -> None:
        self._node.trace = trace


def live_records() -> list[Record]:
    """The handles that are not done, oldest first. The owner and needs of each are among them."""
    return [Record(node) for node in sorted(above(gate.nodes()), key=by_age)]


def with_dependencies(records: Iterable[Record]) -> set[Record]:
    """These records, and all that they depend on."""
    return {Record(node) for node in above(record._node for record in records)}


def who(holder: Holder | None) -> str:
    if holder is None:
        return "queued work"
    if (task := holder.task_name) is not None:
        return f"task {task!r}"
    ident = holder.ident
    names = (f"thread {thread.name!r}" for thread in threading.enumerate() if thread.ident == ident)
    return next(names, "a thread that has ended")


class Trace(ABC):
    """What an observer keeps on a handle. The core asks it two things, even after the audit."""

    __slots__ = ()

    @property
    @abstractmethod
    def closed_at(self) -> str | None:
        """Where the handle was closed, for the text of a ClosedError."""

    @abstractmethod
    def collected(self, record: Record, is_leak: bool) -> bool:
        """The open handle was collected. Return True to report that in place of the warning."""

    def on_drop(self, node: Node, is_leak: bool) -> bool:
        return self.collected(Record(node), is_leak)


class Observer(Protocol):
    """Its methods are called on any thread and by the collector, so they must not block."""

    def made(self, record: Record) -> None: ...

    def leased(self, record: Record) -> object:
        """A call begins. The result is the lease's note."""

    def closing(self, records: list[Record]) -> None:
        """These open handles are about to be closed."""


class Subscription:
    """Passes the core's events to an observer while it is on. Only one is on at a time."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    @property
    def is_on(self) -> bool:
        return process.observer is self

    def switch(self, on: bool) -> None:
        process.observe(self if on else None)

    # What the core calls.

    def made(self, node: Node) -> None:
        self._observer.made(Record(node))

    def leased(self, node: Node) -> object:
        return self._observer.leased(Record(node))

    def closing(self, nodes: list[Node]) -> None:
        if nodes:
            self._observer.closing([Record(node) for node in nodes])
