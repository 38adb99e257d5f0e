"""A version that drains: what a Slot holds, and what a cache's entry is.

Requests lease the version, and use what it owns. So once it is replaced it takes no new requests,
but what it owns stays open until the old ones have ended. Any of them may be the last lease out,
and so be left with its destructors, which therefore never run on an event loop.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from .._gate import Lease, gate
from .._gate.holder import Holder
from .._gate.terms import CALL, CLEANUP, CYCLE, DONE, NEED
from .._platform.interrupts import always
from .close import retire
from .edges import pass_on_lock
from .handle import Handle
from .holders import places_needed
from .node import Node, owned, release_all

_FEW = 16


def make_version(handle: Handle[Any]) -> None:
    """Raises ClosedError if the handle is closed."""
    node = handle._node
    if node.closed:
        raise node.refusal()
    node.retires = True
    keep_off_loop(handle)


def keep_off_loop(handle: Handle[Any]) -> None:
    """This covers all that the resource owns. What is made later takes it from its owner."""
    for each in owned([handle._node, handle._node.resource]):
        each.off_loop = True


def retire_version(handle: Handle[Any]) -> None:
    """Close it, without waiting for its requests or cancelling them."""
    retire([handle._node])


def value_type(handle: Handle[Any]) -> type:
    return type(handle._node.value)


# What a cache asks about its entries.

# `on_release(lease, key, function)` has `function()` called when the lease ends, on whichever
# thread ends it. The function must not block, and may be called twice.
on_release: Callable[[Lease[Any], None, Callable[[], object]], None] = gate.watch


def on_close(handle: Handle[Any], function: Callable[[], object]) -> None:
    """The same for the close of a handle that is seldom leased: each release has to watch again."""

    def look() -> None:
        if not node.closed:
            gate.watch(node, look, look)
        if node.closed:  # perhaps just before the watch
            function()

    node = handle._node
    look()


def lock_parts(version: Handle[Any], service: Handle[Any]) -> None:
    """Give what a version owns the Lock of a service's owner. The handles between do without."""
    node, owner = version._node, service._node.owner
    if owner is not None and owner.lock is not None:
        node.take_lock_of(owner)
        for child in node.children():
            pass_on_lock(child)
        node.lock = None


def holders_under(handles: Iterable[Handle[Any]], only_calls: bool) -> list[Holder | None]:
    """The holder of each lease on these handles and on all that they own. None is queued work.

    Besides calls, there are the leases of destructors, hooks and callbacks that are running.
    """
    return [
        holder
        for node in owned(handle._node for handle in handles)
        for holder, role, _ in node.leases()
        if role == CALL or not only_calls
    ]


def holding_up_destructors(handles: Iterable[Handle[Any]]) -> list[Holder]:
    """Who has the only place of a lock, or the only thread of a pool, that a destructor needs."""
    nodes = [node for node in owned(each._node for each in handles) if node.destroy is not None]
    needed = [places for node in nodes for places in places_needed(node)]
    return [holder for places in needed if len(places) == 1 for holder in places[0]]


def tell_lease_times(
    version: Handle[Any], lease_times: Callable[[], list[tuple[Holder | None, float]]]
) -> None:
    """Let a snapshot say how long each lease has lasted. The gate keeps no times."""
    version._node.options = replace(version._node.options, lease_times=lease_times)


def is_needed_from_outside(handles: Iterable[Handle[Any]]) -> bool:
    """Whether a share, a view or a dependant keeps these handles, or something that they own."""
    parts = set(owned(handle._node for handle in handles))
    return any(not parts.issuperset(part.dependants()) for part in parts)


def is_part_of(handle: Handle[Any], version: Handle[Any]) -> bool:
    node: Node | None = handle._node
    while node is not None and node is not version._node:
        node = node.owner
    return node is not None


def using_parts(version: Handle[Any], work: Callable[[], object]) -> None:
    """Call `work` with the right to lease all that a closed version owns and has not destroyed."""
    pins: list[Any] = []

    def pin_then_work() -> None:
        for node in owned([version._node]):
            pins.append(gate.admit(node, CLEANUP))
        work()

    always(pin_then_work, partial(release_all, pins))


def tie_to(handle: Handle[Any], version: Handle[Any], outer: Handle[Any]) -> None:
    """Do for a handle that the version does not own what an owner would, short of closing it.

    A close that cancels the version's calls also cancels the handle's, and `outer`, which owns the
    version, is destroyed only after the handle.
    """

    def cancel(_value: object) -> None:
        if not handle.closed:
            handle.cancel(owned=True)

    # Not a need of the version itself, whose hook would then wait until the handle is closed.
    if gate.relink(handle._node, None, outer._node, NEED, None) == CYCLE:
        raise ValueError(f"{outer.name!r} cannot hold {handle.name!r}, on which it depends")
    version._node.options = replace(version._node.options, cancel=cancel)
    keep_off_loop(handle)


class Draining:
    """Versions that have been replaced, and may not have been destroyed yet."""

    def __init__(self) -> None:
        self._nodes: dict[Node, None] = {}
        self._prune_at = _FEW

    def add(self, handle: Handle[Any]) -> None:
        if len(self._nodes) >= self._prune_at:  # only each time it has doubled
            for node in self._nodes.copy():
                if node.state == DONE:
                    self._nodes.pop(node, None)
            self._prune_at = max(_FEW, 2 * len(self._nodes))
        self._nodes[handle._node] = None

    def reaches(self, current: Handle[Any], handle: Handle[Any]) -> bool:
        """Whether `handle` is `current` or one of these versions, or is owned by one."""
        node: Node | None = handle._node
        while node is not None and node is not current._node and node not in self._nodes:
            node = node.owner
        return node is not None

    def together_with(self, current: Handle[Any]) -> list[Node]:
        """What `Closeable._roots` is to return."""
        return list({current._node: None, **self._nodes.copy()})
