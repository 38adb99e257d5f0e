"""What users hold: leases, handles, locks and guarded functions.

Each method asks for a transition, and calls the policy if the answer is not the plain one.

Ctrl-C can land between a lease's making and its `with` block, where no Python code can catch it. So
a lease that was never released ends when it is dropped. Only such a lease has a finalizer, since
one would swallow any Ctrl-C that arrived while it ran.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, Generic, NoReturn, TypeVar, final

from ..._platform.stdlib import unbroken_entry
from ..terms import CALL, PIN, Hook, Wake
from . import leases
from .records import HELD, LeaseRecord, LockRecord, Node, current_holder
from .transition import adds, core, process, reentered

T_co = TypeVar("T_co", covariant=True)

_audited = False


def audit(on: bool) -> None:
    """Set whether the policy hears of every call."""
    global _audited
    _audited = on


class Lease(Generic[T_co]):
    """A call in flight. The resource is not destroyed until the lease is released."""

    __module__ = "lifeguard"
    __slots__ = ("__weakref__", "_handle", "_hook", "_is_leader", "_on_cancel", "_record", "_view")
    _handle: object  # keeps the handle from being collected
    _hook: Hook | None
    _is_leader: bool
    _on_cancel: Wake | None
    _record: LeaseRecord
    _view: Callable[[Any, Lease[Any]], Any] | None

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle 'lifeguard.Lease' object")

    @property
    def value(self) -> T_co:
        """The resource. Raises ClosedError once the lease is released."""
        if (node := self._record.node) is None:
            return None  # type: ignore[return-value]
        value: T_co = node.value
        view = self._view
        if node._generation != process().generation:
            node._read("_state")  # which inherits it
        if not (self._held and node._is_usable()):
            core.policy.lapsed(node)
        return value if view is None else view(value, self)

    @property
    def cancelled(self) -> bool:
        """Whether this call has been asked to stop."""
        return self._record.cancelled

    def cancel(self) -> None:
        """Ask this call to stop: set `cancelled`, and run `on_cancel` unless it has run."""
        core.policy.cancel(self)

    def branch(self, *, on_cancel: Wake | None = None, handoff: bool = False) -> Lease[T_co]:
        """Take a further lease for the same call, even if close has begun."""
        _check(on_cancel)
        trunk = self._record
        lease = _new(trunk.node, trunk.role, trunk.lock, self._handle, on_cancel, handoff)
        try:
            if not leases.branch(lease._record, trunk):
                core.policy.lapsed(trunk.node)
            lease = _announce(lease, on_cancel)
            if trunk.cancelled:
                lease.cancel()
            return lease
        except BaseException:
            lease.release()
            raise

    @unbroken_entry
    def release(self) -> None:
        """End the lease. Any thread may call this, and a second call does nothing."""
        try:
            self._release()
        except BaseException:
            self._release()
            raise

    def _release(self) -> None:
        # The lock is kept until a running hook has ended, or that could interrupt the next call.
        leases.release(self._record, keep_lock=self._on_cancel is not None)
        if self._hook is not None:
            core.policy.disarm(self._hook, not process().is_inside())
        if self._on_cancel is not None:
            leases.release(self._record)
        self.__class__ = Lease
        self._handle = self._on_cancel = self._view = None

    def __enter__(self) -> T_co:
        record = self._record
        was_entered = record.is_entered
        try:
            if leases.enter(record, current_holder()):
                if self._in_line or (record.node is not None and record.node.tracked):
                    core.policy.entered(self)
                return self.value
        except BaseException:
            if not was_entered:
                self.release()
            raise
        core.policy.entered_twice(record.node)

    @unbroken_entry
    def __exit__(self, kind: object, error: object, traceback: object, /) -> None:
        self.release()
        if self._record.cancelled:
            core.policy.cut_off()

    # For the core.

    def _lead(self, view: Callable[[Any, Lease[Any]], Any] | None) -> Lease[Any]:
        """Make `cancel` reach the branches, and `value` give `view(value, lease)`."""
        self._record.call, self._is_leader, self._view = object(), True, view
        return self

    @property
    def _node(self) -> Any:
        return self._record.node

    @property
    def _lock(self) -> Any:
        return self._record.lock

    @property
    def _holder(self) -> Any:
        return self._record.holder

    @property
    def _role(self) -> int:
        return self._record.role

    @property
    def _held(self) -> bool:
        return self._record.state == HELD

    @property
    def _in_line(self) -> bool:
        is_in_line = self._record.lock is not None and leases.is_in_line(self._record)
        if is_in_line and process().is_inside():
            raise reentered()
        return is_in_line

    def _set_note(self, note: object) -> None:
        self._record.note = note


class _Unreleased(Lease[T_co]):
    __slots__ = ()

    @unbroken_entry
    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        try:
            if not is_finalizing():
                self._end_dropped()
        except BaseException:
            self._end_dropped()
            raise

    def _end_dropped(self) -> None:
        if self._hook is not None:
            core.policy.disarm(self._hook, False)
        # During a collector pass, another finalizer may yet revive this lease: asyncio's does, to
        # run an async generator's `finally`. Whether one has is known when the pass is over.
        record = self._record
        if record.lease() is None:  # the pass has cleared its weak references
            core.policy.as_collector(_release_unless_revived, (record, weakref.ref(self)))
        else:
            core.policy.as_collector(leases.release, record)


def _release_unless_revived(collected: tuple[LeaseRecord, weakref.ref[Any]]) -> None:
    record, ref = collected
    if (lease := ref()) is None:
        leases.release(record)
    else:  # a finalizer runs only once
        record.lease = weakref.ref(
            lease, lambda _: core.policy.as_collector(leases.release, record)
        )


def _check(on_cancel: object) -> None:
    if on_cancel is not None:
        core.policy.check_hook(on_cancel)


def _new(
    node: Node | None,
    role: int,
    lock: LockRecord | None,
    handle: object,
    on_cancel: Wake | None,
    handoff: bool,
) -> Lease[Any]:
    lease: Lease[Any] = Lease()
    lease._record = LeaseRecord(node, role, lock, None if handoff else current_holder())
    lease._record.lease = weakref.ref(lease, id)  # a callback has it cleared before any finalizer
    lease._handle, lease._on_cancel = handle, on_cancel
    lease._hook, lease._view, lease._is_leader = None, None, False
    lease.__class__ = _Unreleased
    return lease


def admit(
    node: Any,
    role: int,
    lock: Any = None,
    handle: object = None,
    on_cancel: Wake | None = None,
    handoff: bool = False,
    /,
) -> Lease[Any] | None:
    """A new lease, which may be in line for `lock`; or None if the node refuses it.

    A handoff asks for the lock when it is entered. A turn, which has no node, asks at once.
    """
    lease = _new(node, role, lock, handle, on_cancel, handoff)
    try:
        if leases.admit(lease._record, not handoff or node is None, process().is_inside()):
            return lease
        lease.release()
        return None
    except BaseException:
        lease.release()
        raise


def bypass_lock(lease: Lease[Any]) -> None:
    leases.bypass_lock(lease._record)


def _announce(lease: Lease[Any], on_cancel: Wake | None) -> Lease[Any]:
    if lease._in_line or lease._node.tracked or _audited or not lease._held:
        lease = core.policy.admitted(lease, on_cancel)
    elif on_cancel is not None and lease._role == CALL:
        canceller = core.policy.canceller.get()
        if canceller is not None:
            canceller._cover(lease)
    return lease


class BaseHandle(Generic[T_co]):
    """The part of a handle that takes leases."""

    __slots__ = ("__weakref__", "_node")
    _node: Any

    def lease(self, *, on_cancel: Wake | None = None, handoff: bool = False) -> Lease[T_co]:
        """Begin a call, or raise ClosedError.

        `on_cancel()` interrupts this one call. `handoff=True` is for queued work: the lease has
        no holder until it is entered.
        """
        _check(on_cancel)
        lease: Lease[T_co] | None = None
        try:
            lease = admit(self._node, CALL, self._node.lock, self, on_cancel, bool(handoff))
            if lease is None:
                granted: Lease[T_co] = core.policy.refused(self, bool(handoff))
                return granted
            return _announce(lease, on_cancel)
        except BaseException:
            if lease is not None:
                lease.release()
            raise


class BaseLock(LockRecord):
    """The part of a Lock or Limit that is a `with` block."""

    def __init__(self, places: int, reentrant: bool, /) -> None:
        super().__init__(min(places, sys.maxsize), reentrant)
        self._blocks: dict[Lease[Any], None] = {}

    def __enter__(self) -> None:
        turn: Lease[Any] | None = None
        try:
            turn = admit(None, PIN, self)
            assert turn is not None
            if turn._in_line:
                core.policy.entered(turn)
            self._blocks[turn] = None
        except BaseException:
            if turn is not None:
                self._blocks.pop(turn, None)
                turn.release()
            raise

    @unbroken_entry
    def __exit__(self, *exc_info: object) -> None:
        chosen: list[Lease[Any]] = []
        try:
            self._choose_block(chosen).release()
        except BaseException:
            self._choose_block(chosen).release()
            raise

    @adds
    def _choose_block(self, chosen: list[Lease[Any]]) -> Lease[Any]:
        """Take this thread's innermost block. A repeat takes the same one.

        Of a Limit, this greenlet's come first, and another thread's will do.
        """
        if not chosen:
            me, blocks = current_holder(), list(self._blocks)
            mine = [turn for turn in blocks if turn._holder.ident == me.ident]
            if not self._reentrant:
                mine = [t for t in mine if t._holder.shares_stack_with(me)] or mine or blocks
            chosen += mine[-1:]
        if not chosen:
            raise RuntimeError("a lock's `with` block must end on the thread where it began")
        self._blocks.pop(chosen[0], None)
        return chosen[0]


def _forwarded(name: str) -> Any:
    return property(
        lambda guard: getattr(guard._function, name),
        lambda guard, value: setattr(guard._function, name, value),
        lambda guard: delattr(guard._function, name),
    )


@final
class Guard:
    """Calls `function` with each handle argument leased, and `first` too if it is not None.

    The C twin does that itself when it can do so without waiting. Every other call goes to
    `slowly`, which gets the guard and the same arguments.
    """

    restype = _forwarded("restype")
    argtypes = _forwarded("argtypes")
    errcheck = _forwarded("errcheck")

    def __init__(
        self, function: Callable[..., Any], slowly: Callable[..., Any], first: object, /
    ) -> None:
        self._function = function
        self._slowly = slowly
        self._first: Any = first
        self._declared = 0  # the arguments that are known to take a 64-bit int whole

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._slowly(self, args, kwargs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        binds = instance is not None and hasattr(type(self._function), "__get__")
        return MethodType(self, instance) if binds else self
