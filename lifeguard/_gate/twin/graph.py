"""The transitions of nodes and edges."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context
from functools import partial
from heapq import heappop, heappush
from itertools import islice, pairwise
from operator import attrgetter
from typing import Any

from ..._platform import stdlib
from ..terms import (
    ABANDONED,
    ALONE,
    CALL,
    CLAIMED,
    CLEANUP,
    CLOSED,
    CYCLE,
    DESTROYING,
    DETACHED,
    DONE,
    ENDING,
    GONE,
    GRACEFUL,
    INHERITED,
    LEASED,
    NEED,
    NEED_EVEN_IF_CLOSED,
    NEEDED,
    OPEN,
    READY,
    REFUSED,
    RELINKED,
    TRANSFER,
    TRANSFERRED,
    Hold,
)
from .ctrl_c import holding_ctrl_c
from .leases import end, grant, has_room, hold, wake
from .records import HELD, WAITING, LeaseRecord, LockRecord, Node, current_holder
from .transition import adds, changes, core, let_go, process, removes, require_stack

# The frames that a destructor can count on. With fewer, it is left for a later close or the exit.
_DESTRUCTORS_STACK = 40

# Every unfinished node, and every inherited one. This is what keeps their values alive.
_registry: dict[Node, None] = {}
stdlib.keep_forever(_registry)


def link(
    node: Node,
    handle: Any,
    owner: Node | None,
    needs: tuple[Node, ...],
    check: Iterable[Node] | None,
) -> Any:
    """Add a node. Returns None; or, having changed nothing, the first of `check` that is closed.

    By default `check` is the owner and the needs. With `()` the caller has pinned those, and the
    node is born closed if one of them is.
    """
    if hasattr(handle, "_node"):
        raise TypeError("a handle cannot be initialised twice")
    # Two, since a pending Ctrl-C ends the first callback before its first line.
    refs = [weakref.ref(handle, partial(_dropped, node)) for _ in range(2)]
    return _link(node, handle, refs, owner, needs, check)


@adds
def _link(
    node: Node,
    handle: Any,
    refs: object,
    owner: Node | None,
    needs: tuple[Node, ...],
    check: Iterable[Node] | None,
) -> Node | None:
    edges = [*needs] if owner is None else [owner, *needs]
    for other in edges if check is None else check:
        other._inherit()
        if other._state != OPEN:
            return other
    if check == () and any(other.closed for other in edges):
        node._state = CLOSED
    node._owner, node._needs, node._refs = owner, dict.fromkeys(needs, 1), refs
    try:
        _add(node, handle)
    except BaseException:  # the handle is about to be dropped, and its destructor needs the edges
        _add(node, handle)
        raise
    return None


def _add(node: Node, handle: Any) -> None:
    for other in node._edges():
        other._dependants[node] = None
    _registry[node] = None
    if (owner := node._owner) is not None:
        node.off_loop = node.off_loop or owner.off_loop
        node.handle = handle if owner.keeps_alive else None
    handle._node = node


def _dropped(node: Node, _: object, is_finalizing: Any = sys.is_finalizing) -> None:
    if not is_finalizing() and node in _registry and not node.closed:
        core.policy.dropped(node)


def relink(node: Node, old: Node | None, new: Node | None, kind: int, destroy: Any) -> int:
    """Remove an edge to `old` and add one to `new`; either may be None.

    OWNER and TRANSFER replace the owner, whichever it is. TRANSFER also replaces the destructor.
    """
    return _relink(node, old, new, kind, destroy, {})


@changes
def _relink(
    node: Node, old: Node | None, new: Node | None, kind: int, destroy: Any, before: dict[Node, int]
) -> int:
    """`before` notes the edges as they were, so that a repeat adds and removes no second one."""
    node._inherit()
    if node._state > CLOSED or not node._is_usable():
        return REFUSED
    if new is not None:
        new._inherit()
        if new._state > (CLOSED if kind == NEED_EVEN_IF_CLOSED else OPEN):
            return REFUSED
        if _depends_on(new, node):
            return CYCLE
        new._dependants[node] = None
    if kind in (NEED, NEED_EVEN_IF_CLOSED):
        for other in filter(None, (old, new)):
            edges = before.setdefault(other, node._needs.get(other, 0))
            node._needs[other] = edges + (other is new) - (other is old and edges > 0)
            if not node._needs[other]:
                del node._needs[other]
    else:
        let_go(node.destroy, node.handle)
        if kind == TRANSFER and node._skip != INHERITED:
            node.destroy, node._skip = destroy, TRANSFERRED
        if node._owner is not None:
            before.setdefault(node._owner, 1)
        old, node._owner, node.handle = next(iter(before), None), new, None
        node.off_loop = node.off_loop or (new is not None and new.off_loop)
    if old is not None and old is not node._owner and old not in node._needs:
        old._dependants.pop(node, None)
    return RELINKED


def _reach(start: Node, step: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    queue, seen = [start], {start}
    yield start
    for each in queue:
        for other in step(each):
            if other not in seen:
                seen.add(other)
                queue.append(other)
                yield other


def _above(node: Node) -> Iterator[Node]:
    return _reach(node, Node._edges)


def _below(node: Node) -> Iterator[Node]:
    return _reach(node, lambda each: list(each._dependants))


def _depends_on(node: Node, target: Node) -> bool:
    """Whether a path of no or more edges leads from `node` to `target`.

    It searches from both ends by turns, and so costs as much as the smaller side.
    """
    if not target._dependants:
        return node is target
    steps = zip(_above(node), _below(target), strict=False)
    return any(up is target or down is node for up, down in steps)


@changes
def mark(roots: list[Any], reach: int) -> list[Any]:
    """Close these nodes, and what they own as far as `reach` says. Returns all, oldest first."""
    found = dict.fromkeys(roots)
    queue: list[Node] = list(found)
    for node in queue:
        _close(node)
        if reach == ALONE or (reach == GRACEFUL and node.retires and _has_calls(node)):
            continue
        for child in list(node._dependants):
            if child._owner is node and child not in found:
                found[child] = None
                queue.append(child)
    return sorted(queue, key=attrgetter("serial"))


def _has_calls(node: Node) -> bool:
    return any(lease.role == CALL for lease in list(node._leases))


def _close(node: Node) -> None:
    node._inherit()
    if node._state == OPEN:
        wake(node._waiters)
        node._state = CLOSED
    # All are turned away before any leaves the line, or that could hand the lock to the next.
    waiting = [lease for lease in list(node._leases) if lease.state == WAITING]
    for lease in waiting:
        if lease.lock is not None:
            lease.lock._queue.pop(lease, None)
    for lease in waiting:
        end(lease)


@adds
def obstacle(node: Node) -> tuple[int, list[Hold], list[list[Hold]]]:
    """Why a closed node is not DONE, and who is in the way.

    That is its leases and, if its destructor has yet to take a lock that is full, who has that.
    """
    node._inherit()
    if node._state == DESTROYING:
        reason = CLAIMED
    elif node._count:
        reason = LEASED
    elif node._state == DONE or node._skip == ABANDONED:
        reason = GONE
    elif node._dependants:
        reason = NEEDED
    else:
        reason = READY
    leases = [(lease.holder, lease.is_bound) for lease in list(node._leases) if lease.state == HELD]
    if node.lock is None or node._state != CLOSED:
        return reason, leases, []
    return reason, leases, node.lock._places_if_full()


def sweep(queue: list[Any], freed: list[Any], done: list[Any] | None, failures: object) -> None:
    """Destroy nodes newest first, and stop at one that is not simply ready.

    `queue` is sorted with the newest last, and that is where the node it stopped at is left. What a
    node's end frees goes on the heap `freed`, and joins the queue when it is the newest of all. A
    node may come twice. `done`, if given, gets each that is DONE.
    """
    while queue or freed:
        while freed and not (queue and queue[-1] < freed[0]):
            if queue[-1:] != freed[:1]:
                queue.append(freed[0])
            heappop(freed)
        node = queue[-1]
        is_simple = not (node.dispatched or node.off_loop)
        if node.state != DONE and not (is_simple and _destroy(node, failures, node.lock)):
            return
        for other in node._freed():
            heappush(freed, other)
        if done is not None:
            done.append(node)
        queue.pop()


def destroy(node: Node, failures: object, take_lock: bool) -> bool:
    """Destroy a node here if it is ready, and say whether it is DONE.

    With `take_lock`, it is ready only if its lock has a place free.
    """
    return _destroy(node, failures, node.lock if take_lock else None)


def _destroy(node: Node, failures: object, lock: LockRecord | None) -> bool:
    require_stack(_DESTRUCTORS_STACK)
    destroy_here = partial(_destroy_here, node, failures, lock)
    return destroy_here() if node.destroy is None else holding_ctrl_c(destroy_here)


def _destroy_here(node: Node, failures: object, lock: LockRecord | None) -> bool:
    lease, called = LeaseRecord(node, CLEANUP, lock, current_holder()), False
    context = copy_context()
    context.run(core.policy.canceller.set, None)
    try:
        if _claim(node, lease):
            destructor = None if node._skip == INHERITED else node.destroy
            try:
                # One line: CPython delivers no interrupt between a store and the call after it.
                called = True; destructor is None or context.run(destructor, node.value)  # noqa: E702  # fmt: skip
            except BaseException as error:
                if not called:
                    raise
                core.policy.failed(node, error, failures)
            # Freeing a value may be part of destroying it, so that comes while the edges hold.
            del destructor
            if node.skip != INHERITED:
                node.value = node.destroy = None
        _finish(node, lease, called)
        return node.state == DONE
    except BaseException:
        _finish(node, lease, called)
        raise


@changes
def _claim(node: Node, lease: LeaseRecord) -> bool:
    node._inherit()
    if node._state != CLOSED or node._skip == ABANDONED or node._dependants or node._count:
        return False
    if lease.lock is not None and not has_room(lease.lock):
        return False
    node._leases[lease], node._state = None, DESTROYING
    hold(lease)
    if lease.lock is not None:
        grant(lease, lease.lock, object())
    return True


@removes
def _finish(node: Node, lease: LeaseRecord, called: bool) -> None:
    """End a claim. If an interrupt came before the destructor, the node is CLOSED again.

    A callback that began while the destructor ran may still need the edges and the kept objects.
    The node is then ENDING, and a later `destroy` makes it DONE.
    """
    node._inherit()
    has_claim = called or lease in node._leases
    if has_claim and node._state != DONE:
        node._state = ENDING if called else CLOSED
    if node._state >= ENDING and not node._count:
        for other in node._edges():
            other._dependants.pop(node, None)
        node._state = DONE
        if node._skip != INHERITED:
            let_go(node.value, node.destroy, node.options, node.handle, node._kept)
            node.value = node.destroy = node.handle = node._refs = None
            node.options, node._kept = core.policy.PLAIN, {}
            _registry.pop(node, None)
    if has_claim or lease.state != WAITING:  # a claim that failed has changed nothing
        end(lease)
    if has_claim or node._state == DONE:
        wake(node._waiters)


def detach(node: Node, resource: Node, destroy: Any) -> bool:
    """Close a reference and replace its resource's destructor, unless anyone else is using it."""
    return _detach(node, resource, destroy, current_holder())


@changes
def _detach(node: Node, resource: Node, destroy: Any, me: Any) -> bool:
    node._inherit()
    resource._inherit()
    if node._state != OPEN or node._dependants:
        return False
    if resource is not node and (resource._state == OPEN or len(resource._dependants) > 1):
        return False
    for lease in [*node._leases, *resource._leases]:
        if lease.state == HELD and not (lease.holder and lease.holder.shares_stack_with(me)):
            return False
    if resource._skip != INHERITED:
        let_go(resource.destroy)
        resource.destroy, resource._skip = destroy, DETACHED
    _close(node)
    return True


@adds
def abandon(node: Node) -> None:
    """Make sure that a node is never claimed, unless it has been."""
    node._inherit()
    if node._state <= CLOSED and node._skip in (0, TRANSFERRED):
        node._skip = ABANDONED


@adds
def replace(node: Node, cell: list[Any], new: object) -> bool:
    """Put an object in one of `node.kept`. False if it is too late.

    C may have given the old one to any call or destructor on the node or on a dependant.
    """
    node._inherit()
    if node._state > CLOSED or not node._is_usable():
        return False
    if (old := cell[0]) is not None:
        for each in _in_use_at_or_below(node):
            lease = _newest_lease(each)
            lease.kept.append(old)
        let_go(old)
    cell[0] = new
    return True


def _in_use_at_or_below(node: Node) -> list[Node]:
    """Found from the dependants or from the process's leases, whichever are fewer."""
    held: Any = process().leases
    nodes = list(islice(_below(node), len(held) + 1))
    if len(nodes) > len(held):
        nodes = [lease.node for lease in list(held) if lease.node and _depends_on(lease.node, node)]
    for each in nodes:
        each._inherit()
    return [each for each in nodes if each._leases and (each._count or each._state == DESTROYING)]


def _newest_lease(node: Node) -> LeaseRecord:
    """What this lease keeps lasts until all the node's leases have ended.

    That is because each lease keeps the list of the one after it. A lease that keeps anything has
    been linked in that way already, as have those before it, so each is visited only once.
    """
    leases = []
    try:
        for lease in reversed(node._leases):
            leases.append(lease)
            if lease.kept:
                break
    except RuntimeError:  # a signal handler added one
        return _newest_lease(node)
    for older, newer in pairwise(reversed(leases)):
        older.kept.append(newer.kept)
    return leases[0]


@adds
def nodes() -> list[Any]:
    """Every unfinished node that this process can use, oldest first."""
    generation = process().generation
    return [
        node
        for node in list(_registry)
        if node._state != DONE
        and (node.reuse or (node._generation == generation and node._skip != INHERITED))
    ]
