"""The invariants of docs/internals.md, as one function. Only the tests call it."""

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from typing import Any

from . import ACCELERATED
from .terms import CALLBACK, CLEANUP, CLOSED, DESTROYING, DONE, ENDING, OPEN


def check(nodes: Iterable[Any]) -> None:
    """Raise AssertionError unless these nodes, and their locks, are sound.

    Call it between transitions, while no other thread can make one. The C twin does not show its
    counts and places, so those are checked on the Python twin alone.
    """
    edges = {}
    for node in nodes:
        state, dependants = node.state, node.dependants()
        edges[node] = [] if state == DONE else _edges_of(node)
        if state >= DESTROYING:
            _require(not dependants, node, "was claimed before its dependants")
            roles = {role for _, role, _ in node.leases()}
            allowed = {DESTROYING: {CALLBACK, CLEANUP}, ENDING: {CALLBACK}, DONE: set()}[state]
            _require(roles <= allowed, node, "was claimed while leased")
        for other in edges[node]:
            _require(other.state <= CLOSED, node, "has an edge to a claimed node")
            _require(node in other.dependants(), node, "is not among its edge's dependants")
        for other in dependants:
            is_linked = other.state != DONE and node in _edges_of(other)
            _require(is_linked, node, "has a dependant with no edge to it")
        if node.lock is not None:
            _check_lock(node, node.lock)
        if not ACCELERATED:
            _check_counts(node)
    try:
        TopologicalSorter(edges).prepare()
    except CycleError as cycle:
        raise AssertionError(f"the edges have a cycle: {cycle.args[1]}") from None


def _edges_of(node: Any) -> list[Any]:
    return [other for other in (node.owner, *node.needs) if other is not None]


def _check_lock(node: Any, lock: Any) -> None:
    holders = lock._holders()
    _require(bool(holders) or not lock._waiting, node, "has a free lock with a line")
    if lock._reentrant:
        stacks = {(holder.thread, id(holder.greenlet)) for holder in holders if holder is not None}
        _require(len(stacks) <= 1, node, "has a Lock with two holders")
    if not ACCELERATED:
        places = len(set(lock._granted.values()))
        _require(places <= lock._places, node, "has a lock with too many places taken")
        _require(places == lock._places or not lock._queue, node, "has a lock with room and a line")


def _check_counts(node: Any) -> None:
    from .twin.records import WAITING

    leases = list(node._leases)
    _require(node._count == sum(lease.counts for lease in leases), node, "has a wrong count")
    is_waited_for = any(lease.state == WAITING for lease in leases)
    _require(node._state == OPEN or not is_waited_for, node, "is closed with a lease waiting")


def _require(condition: bool, node: Any, fault: str) -> None:
    if not condition:
        raise AssertionError(f"{node.label!r} {fault}")
