"""The state: nodes, leases and locks. Only transitions write the fields that begin with `_`."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Any

from ..holder import Holder, identify
from ..terms import CALL, CLOSED, DONE, INHERITED, OPEN, Hold, LeaseInfo, Wake
from .transition import adds, process

# A lease's state.
WAITING, HELD, RELEASED = range(3)

_serials = itertools.count(1)


def current_holder() -> Holder:
    return identify(threading.get_native_id())


class Node:
    def __init__(self, value: Any, destroy: Any, label: Any, options: Any) -> None:
        self.value = value
        self.destroy: Callable[[Any], object] | None = destroy
        self.serial = next(_serials)

        # Settings, which the core writes.
        self.lock: LockRecord | None = None
        self.reuse = False  # it stays open in a forked child
        self.tracked = False  # the policy hears of each lease
        self.keeps_alive = False  # the handles that it owns are not collected
        self.off_loop = False  # passed on to what it owns
        self.dispatched = False  # like `off_loop`, it has `sweep` leave the node to the core
        self.retires = False  # a graceful close leaves what it owns open until its calls end

        # The core's own, which the gate only stores.
        self.label = label
        self.options = options
        self.trace: Any = None
        self.promised = False  # a close has said that its calls may finish
        self.handle: Any = None  # if its owner keeps it alive; or, in C, an object to free after it

        self._state = OPEN
        self._skip = 0
        self._forked = False
        self._generation = process().generation
        self._owner: Node | None = None
        self._needs: dict[Node, int] = {}  # with the number of edges to each
        self._dependants: dict[Node, None] = {}
        self._leases: dict[LeaseRecord, None] = {}
        self._count = 0  # of the leases that keep it from being claimed
        self._overlaps = 0  # see MOST_OVERLAPS
        self._waiters: dict[Hashable, Wake] = {}
        self._kept: dict[Hashable, list[Any]] = {}
        self._refs: object = None  # weak ones, whose callbacks report the handle's collection

    def __lt__(self, other: Node) -> bool:
        """The newer node comes first, so a heap gives them in the order of destruction."""
        return self.serial > other.serial

    def _inherit(self) -> None:
        """A fork changes no node. Each is brought up to date when the child first looks at it."""
        if self._generation != (generation := process().generation):
            if self._state != DONE:
                self._forked = self._state == OPEN or (self._forked and not self.reuse)
                self._skip = INHERITED
                self._state = OPEN if self._state == OPEN and self.reuse else CLOSED
            self._leases, self._count, self._waiters = {}, 0, {}
            self._generation = generation

    @adds
    def _read(self, field: str) -> Any:
        self._inherit()
        return getattr(self, field)

    @property
    def state(self) -> int:
        state: int = self._read("_state")
        return state

    @property
    def closed(self) -> bool:
        return self.state != OPEN

    @property
    def skip(self) -> int:
        skip: int = self._read("_skip")
        return skip

    @property
    def forked(self) -> bool:
        """Whether it was open when this process inherited it."""
        return bool(self._read("_forked"))

    @property
    def owner(self) -> Any:
        return self._read("_owner")

    @property
    def kept(self) -> dict[Hashable, list[Any]]:
        """The objects to keep until it is DONE, each in a list of one for `replace`."""
        return self._kept

    @property
    @adds
    def needs(self) -> tuple[Any, ...]:
        return tuple(need for need, edges in self._needs.copy().items() for _ in range(edges))

    @property
    @adds
    def busy(self) -> bool:
        """Whether a lease keeps it from being claimed, or from being DONE."""
        self._inherit()
        return self._count > 0

    @property
    @adds
    def has_dependants(self) -> bool:
        return bool(self._dependants)

    @adds
    def dependants(self) -> list[Any]:
        return list(self._dependants)

    @adds
    def _freed(self) -> list[Any]:
        """The closed, unfinished nodes that this one has edges to, and that have no dependant."""
        found = []
        for other in self._edges():
            other._inherit()
            if other._state not in (OPEN, DONE) and not other._dependants:
                found.append(other)
        return found

    @adds
    def leases(self) -> list[LeaseInfo]:
        self._inherit()
        held = [lease for lease in list(self._leases) if lease.state == HELD]
        return [(lease.holder, lease.role, lease.note) for lease in held]

    def _edges(self) -> list[Node]:
        return [*self._needs] if self._owner is None else [self._owner, *self._needs]

    def _is_usable(self) -> bool:
        return self._skip != INHERITED or self.reuse


class LockRecord:
    def __init__(self, places: int, reentrant: bool) -> None:
        self._places = places
        self._reentrant = reentrant
        self._serial = next(_serials)  # several locks are taken in this order
        self._generation = process().generation
        self._granted: dict[LeaseRecord, object] = {}  # to its place, which others may share
        self._queue: dict[LeaseRecord, None] = {}

    def _inherit(self) -> None:
        """In a forked child every lock is free: even this thread may never return to its lease."""
        if self._generation != (generation := process().generation):
            self._granted, self._queue, self._generation = {}, {}, generation

    @adds
    def _holders(self) -> list[Holder | None]:
        self._inherit()
        return [lease.holder for lease in list(self._granted)]

    @adds
    def _places_if_full(self) -> list[list[Hold]]:
        """Who shares each place. Empty if a place is free."""
        self._inherit()
        places: dict[object, list[Hold]] = {}
        for lease, place in self._granted.copy().items():
            places.setdefault(place, []).append((lease.holder, lease.is_bound))
        return list(places.values()) if len(places) >= self._places else []

    @property
    @adds
    def _waiting(self) -> int:
        self._inherit()
        return len(self._queue)


class LeaseRecord:
    """The gate's side of a lease. It must not keep the user's side from being collected."""

    def __init__(
        self, node: Node | None, role: int, lock: LockRecord | None, holder: Holder | None
    ) -> None:
        self.node = node
        self.role = role
        self.lock = lock
        self.holder = holder
        self.generation = process().generation
        self.state = WAITING
        self.counts = False
        self.cancelled = False
        self.is_bound = role != CALL  # see `Hold`
        self.is_entered = False
        self.call: object = None  # shared by a leader and its branches
        self.note: Any = None
        self.kept: list[object] = []  # replaced objects that it could still reach
        self.kept_before: object = None  # those that its call could reach before this branch
        self.waiters: dict[Hashable, Wake] = {}
        self.lease: Callable[[], Any] = type(None)  # a weak reference to the user's side
