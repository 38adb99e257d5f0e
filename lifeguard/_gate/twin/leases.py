"""The transitions of leases and locks."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from ..holder import Holder
from ..terms import CALL, CALLBACK, CLEANUP, CLOSED, DESTROYING, MOST_OVERLAPS, OPEN, Hook, Wake
from .records import HELD, RELEASED, WAITING, LeaseRecord, LockRecord, Node
from .transition import adds, core, let_go, postpone, process, removes


@adds
def admit(lease: LeaseRecord, take_lock: bool, is_nested: bool) -> bool:
    """Add a lease, which may then be waiting for its lock. False if the node refuses it."""
    if (node := lease.node) is not None:
        node._inherit()
        if lease.role == CALLBACK:
            last = DESTROYING if node._is_usable() else OPEN
        else:
            last = OPEN if lease.role == CALL or is_nested else CLOSED
        if node._state > last:
            return False
        if lease.role == CALLBACK and _would_starve_close(node, lease):
            return False
        node._leases[lease] = None
    if lease.lock is None or not take_lock:
        hold(lease)
    else:
        if lease.role != CALL:  # a close would not turn it away, so it has to count from now
            hold(lease)
        _request(lease, lease.lock)
    return True


@adds
def branch(lease: LeaseRecord, trunk: LeaseRecord) -> bool:
    """Add a further lease for the same call. It shares the trunk's place in a Limit."""
    node, lock = lease.node, lease.lock
    assert node is not None
    node._inherit()
    if trunk.state != HELD or node._state > CLOSED or not node._is_usable():
        return False
    node._leases[lease] = None
    hold(lease)
    lease.call = trunk.call
    lease.kept_before = [trunk.kept, trunk.kept_before] if trunk.kept else trunk.kept_before
    if lock is not None and not lock._reentrant:
        lock._inherit()
        if trunk in lock._granted:
            lock._granted[lease] = lock._granted[trunk]
    return True


def hold(lease: LeaseRecord) -> None:
    if lease.state != WAITING:
        return
    process().leases[lease] = None
    node = lease.node
    if node is not None and (node._state <= CLOSED or lease.role == CALLBACK):
        node._count, lease.counts, lease.state = node._count + 1, True, HELD
    lease.state = HELD


def _would_starve_close(node: Node, callback: LeaseRecord) -> bool:
    """Whether to refuse a callback. One that is nested in another adds nothing to the wait."""
    if node._state != CLOSED or not node._count or node._dependants:
        return False
    for other in list(node._leases):
        assert callback.holder is not None
        is_nested = other.holder is not None and other.holder.shares_stack_with(callback.holder)
        if other.role != CALLBACK or is_nested:
            return False
    node._overlaps += 1
    return node._overlaps > MOST_OVERLAPS


@adds
def enter(lease: LeaseRecord, holder: Holder) -> bool:
    """Give a lease a new holder, which needs the lock. False if it has been entered before."""
    if lease.state != HELD or lease.generation != process().generation:
        return True
    if lease.is_entered:
        return False
    lock = lease.lock
    if lock is not None and lock._reentrant and lease in lock._granted:
        former = lease.holder
        assert former is not None
        is_shared = len(lock._granted) > 1
        if not former.shares_stack_with(holder) or (is_shared and former.task is not holder.task):
            _leave_lock(lease)
    lease.holder, lease.is_bound, lease.is_entered = holder, True, True
    if lock is not None and lease not in lock._granted:
        _request(lease, lock)
    return True


@removes
def release(lease: LeaseRecord, keep_lock: bool = False) -> None:
    """End a lease. With `keep_lock`, its lock and kept objects stay until a second release."""
    end(lease, keep_lock)


def end(lease: LeaseRecord, keep_lock: bool = False) -> None:
    lease.state = RELEASED
    if lease.generation == process().generation:
        process().leases.pop(lease, None)
        if (node := lease.node) is not None:
            node._count, lease.counts = node._count - lease.counts, False
            node._leases.pop(lease, None)
        if not keep_lock:
            _leave_lock(lease)
        if node is not None and (node._state == OPEN or not node._count):
            wake(node._waiters, aside=lease.role == CALLBACK)
        wake(lease.waiters)
    if (lease.kept or lease.kept_before) and not keep_lock:
        let_go(lease.kept, lease.kept_before)
        lease.kept, lease.kept_before = [], None


@adds
def bypass_lock(lease: LeaseRecord) -> None:
    """Let a lease that is in line do without its lock."""
    if is_in_line(lease) and lease.lock is not None:
        del lease.lock._queue[lease]
        lease.lock = None
        hold(lease)


def _request(lease: LeaseRecord, lock: LockRecord) -> None:
    lock._inherit()
    if _may_reenter(lease, lock):
        grant(lease, lock, lock._granted[_first(lock._granted)])
    elif has_room(lock) and not lock._queue:
        grant(lease, lock, object())
    else:
        lock._queue[lease] = None


def _may_reenter(lease: LeaseRecord, lock: LockRecord) -> bool:
    """A Lock is re-entered by its thread or greenlet, unless another of its tasks has it."""
    holder = lease.holder
    if not lock._reentrant or holder is None or not lock._granted:
        return False
    return all(
        other.holder is not None
        and other.holder.shares_stack_with(holder)
        and (other.holder.task is None or other.holder.task is holder.task)
        for other in list(lock._granted)
    )


def has_room(lock: LockRecord) -> bool:
    lock._inherit()
    return len(set(lock._granted.values())) < lock._places


def grant(lease: LeaseRecord, lock: LockRecord, place: object) -> None:
    lock._granted[lease] = place
    hold(lease)
    wake(lease.waiters)
    lock._queue.pop(lease, None)


def _first(leases: dict[LeaseRecord, Any]) -> LeaseRecord:
    try:
        return next(iter(leases))
    except RuntimeError:  # a signal handler added one between the two calls
        return _first(leases)


def _leave_lock(lease: LeaseRecord) -> None:
    if (lock := lease.lock) is None:
        return
    lock._inherit()
    lock._queue.pop(lease, None)
    lock._granted.pop(lease, None)
    while lock._queue:
        first = _first(lock._queue)
        if first not in lock._granted and not has_room(lock):
            break
        grant(first, lock, lock._granted.get(first, object()))


@adds
def is_in_line(lease: LeaseRecord) -> bool:
    """Whether a lease has to wait. Not if its holder has been given the Lock meanwhile."""
    if (lock := lease.lock) is None:
        return False
    lock._inherit()
    if lease in lock._queue and _may_reenter(lease, lock):
        _request(lease, lock)
    return lease in lock._queue


@adds
def cancel(node: Node, which: Any, again: bool) -> list[Hook]:
    """Flag calls as cancelled, and return their hooks; with `again`, those flagged before too.

    `which` is None for all calls, or a Lease for that one. A leader also stands for its
    branches and, on another node, for its holder's calls.
    """
    node._inherit()
    hooks = []
    for lease in list(node._leases):
        if lease.state == HELD and lease.role == CALL and _is_chosen(lease, which):
            is_new, lease.cancelled = not lease.cancelled, True
            if (users := lease.lease()) is not None and users._on_cancel is not None:
                users._hook = users._hook or {"function": users._on_cancel}
                if is_new or again:
                    hooks.append(users._hook)
            let_go(users)
    return hooks


def _is_chosen(lease: LeaseRecord, which: Any) -> bool:
    if which is None:
        return True
    record: LeaseRecord = which._record
    if not which._is_leader:
        return lease is record
    if record.node is lease.node:
        return lease.call is record.call
    # Once that lease has ended, its holder works for another request.
    one, other = lease.holder, record.holder if record.state == HELD else None
    return bool(one and other and one.shares_stack_with(other) and one.task is other.task)


@adds
def acting() -> list[tuple[Any, int, Holder]]:
    """The node, role and holder of each destructor, status function and hook, oldest first."""
    leases: list[Any] = list(process().leases)
    return [(lease.node, lease.role, lease.holder) for lease in leases if lease.role >= CLEANUP]


@adds
def watch(subject: Any, key: Hashable, waiter: Wake) -> None:
    """Call `waiter` when a lease is granted or released, or when a node changes.

    An open node changes when it loses a lease or closes, and a closed one when it drains or is
    DONE.

    If there is a waiter under this key already, that one stays.
    """
    _waiters_of(subject).setdefault(key, waiter)


@adds
def unwatch(subject: Any, key: Hashable, waiter: Wake) -> bool:
    """Remove a waiter. False if it is not there, and so has been called or is about to be."""
    waiters = _waiters_of(subject)
    return waiters.get(key) is waiter and waiters.pop(key, None) is waiter


@adds
def notify(node: Node) -> None:
    """Call a node's waiters, for a change that the gate knows nothing of."""
    wake(_waiters_of(node))


def _waiters_of(subject: Any) -> dict[Hashable, Wake]:
    if isinstance(subject, Node):
        subject._inherit()
        return subject._waiters
    record: LeaseRecord = subject._record
    return record.waiters


def wake(waiters: dict[Hashable, Wake], aside: bool = False) -> None:
    for key, waiter in list(waiters.items()):
        postpone(partial(core.policy.aside, waiter) if aside else waiter)
        del waiters[key]
