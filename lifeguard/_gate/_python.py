"""The gate in Python, and the description of both twins.

No lock is taken. Every step is one operation on a dict or an attribute, and each race is settled
by the order of two steps:

    lease    add the lease, then read `slow`          close   set `slow`, then count leases
    release  remove the lease, then read `cancelled`  cancel  set `cancelled`, then look it up

Whichever way they interleave, at least one side sees the other.

Ctrl-C can land before the first line of `__exit__`, where no Python code can catch it. So the gate
holds each lease weakly, and a lease that was never released ends when it is dropped. A released
lease has given up its weak reference: no finalizer runs for it, and none can swallow a Ctrl-C.
"""

from __future__ import annotations

import gc
import sys
import threading
import weakref
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeAlias, TypeVar, final

from .per_thread import PerThread

T_co = TypeVar("T_co", covariant=True)

# `[on_cancel]`. The core appends to it to decide between running the hook and disarming it.
Hook: TypeAlias = list[Any]

# For one lease: the holder's thread id (None if it has no holder), its task, whether that thread
# is the one asking, whether it is a call (and not a pin), and its note.
Holder: TypeAlias = tuple[int | None, object, bool, bool, Any]

_Ref: TypeAlias = "weakref.ref[Lease[Any]]"

_modules = sys.modules

# For the few leases that have any: their ticket, followed by the objects attached to them.
_baggage: dict[_Ref | None, list[Any]] = {}


class _Thread(threading.local):
    # Compared by identity, since a new thread may get a dead one's id.
    token = PerThread(lambda: [threading.get_ident()])


_thread = _Thread()


class _Revived(weakref.ref["Lease[Any]"]):
    """Baggage: a new reference to a lease whose first one the collector has cleared."""


def _follow(ref: _Ref) -> Lease[Any] | None:
    revived = [item for item in _baggage.get(ref, []) if type(item) is _Revived]
    return (revived[-1] if revived else ref)()


def current_task() -> object:
    """The running asyncio task, if any. Never imports asyncio."""
    try:
        asyncio = _modules["asyncio"]
        loop = asyncio._get_running_loop()
    except (KeyError, AttributeError):  # not imported, or only half
        return None
    return None if loop is None else asyncio.current_task(loop)


class Gate:
    __slots__ = ("_leases", "closed", "slow", "value")
    value: Any
    closed: bool
    slow: bool  # send every lease through the core; this twin sets it on closing too
    _leases: dict[_Ref, None]

    def __new__(cls, value: Any, /, *for_init: Any) -> Self:
        self = object.__new__(cls)
        self.value = value
        self.closed = self.slow = False
        self._leases = {}
        return self

    @property
    def busy(self) -> int:
        """The number of leases, pins included."""
        return len(self._leases)

    def close(self) -> None:
        self.slow = self.closed = True

    def admit(
        self, handle: object, on_cancel: Callable[[], object] | None, handoff: bool
    ) -> Lease[Any]:
        """Add a lease, closed or not.

        With None for `handle` it is a pin. With False it is a destructor's or hook's lease on what
        is closed, which is entered as a call is. Neither counts as a call, or is ever cancelled.
        """
        lease: Lease[Any] = Lease()
        lease._gate = self
        lease._handle = handle
        lease._hook = None if on_cancel is None else [on_cancel]
        lease._cancelled = False
        lease._note = lease._view = None
        if handoff:
            lease._thread = lease._task = None
        else:
            lease._thread = _thread.token
            lease._task = current_task() if "asyncio" in _modules else None
        lease._ref = _weak(lease, self)
        self._leases[lease._ref] = None
        return lease

    def holders(self) -> list[Holder]:
        found: list[Holder] = []
        for ref in list(self._leases):
            if (lease := _follow(ref)) is None:
                found.append((None, None, False, True, None))
            else:
                token, is_call = lease._thread, lease._is_call
                mine = token is _thread.token
                found.append((token[0] if token else None, lease._task, mine, is_call, lease._note))
        return found

    def cancel(self) -> list[Hook]:
        """Flag every call as cancelled, and return the hooks of those that are still in."""
        hooks: list[Hook] = []
        seen: set[_Ref] = set()
        # On a closed gate, look again: a branch can slip in before its trunk is flagged.
        while (self.closed or not seen) and (
            fresh := [r for r in list(self._leases) if r not in seen]
        ):
            seen.update(fresh)
            for ref in fresh:
                if (lease := ref()) is not None:
                    hooks += lease._flag()
        return hooks

    def attach(self, kept: object) -> None:
        """Keep an object alive until the current leases have ended."""
        for ref in list(self._leases):
            self._stow(ref).append(kept)

    def _stow(self, ref: _Ref | None) -> list[Any]:
        baggage = _baggage.setdefault(ref, [None])
        # If the lease has ended, its release may be over, and nobody else will clear up. But with
        # anything here it is not over, and still needs that.
        if ref not in self._leases and baggage == [None]:
            _baggage.pop(ref, None)
        return baggage

    def forget_others(self) -> None:
        """After a fork, remove the leases that this thread does not hold. Calls nothing."""
        for ref in list(self._leases):
            if (lease := _follow(ref)) is None or lease._thread is not _thread.token:
                del self._leases[ref]
                _baggage.pop(ref, None)
                if lease is not None:
                    lease._ref = None

    def __call__(self, ref: _Ref, finalizing: Any = sys.is_finalizing) -> None:
        """A lease was dropped. The gate itself is the callback, to save making a bound method."""
        try:
            return self._dropped(ref, finalizing)
        except BaseException:
            self._dropped(ref, finalizing)
            raise

    def _dropped(self, ref: _Ref, finalizing: Callable[[], bool]) -> None:
        try:
            hash(ref)
        except TypeError:  # Ctrl-C kept it out of `_leases`, so it was not hashed while alive
            return
        if not finalizing():
            put_off: list[bool] = []
            self._as_collector(self._drop, ref, put_off)
            put_off.append(True)

    def _drop(self, ref: _Ref, put_off: list[bool]) -> None:
        # A collector pass clears weak references before it runs finalizers, and one of those may
        # have revived the lease: asyncio's does, to run an async generator's `finally` later.
        referrers = gc.get_referrers(ref) if put_off and ref in self._leases else []
        for lease in referrers:
            if type(lease) is Lease:
                self._stow(ref).append(_Revived(lease, lambda _: self(ref)))
                return
        try:
            self._forget(ref)
        except BaseException:
            self._forget(ref)
            raise

    def _forget(self, ref: _Ref | None, hook: Hook | None = None) -> None:
        self._leases.pop(ref, None)  # type: ignore[arg-type]
        self._ended(hook, _baggage.get(ref, [None])[0])
        _baggage.pop(ref, None)

    if TYPE_CHECKING:  # What the core supplies.

        def _lease_slowly(
            self, handle: Any, on_cancel: Callable[[], object] | None, handoff: bool
        ) -> Lease[Any]:
            """Admit or refuse a lease on a gate that is closed or slow."""

        def _branch(
            self, lease: Lease[Any], on_cancel: Callable[[], object] | None, handoff: bool
        ) -> Lease[Any]:
            """Implement `Lease.branch`."""

        def _entering(self, lease: Lease[Any]) -> None:
            """A lease on a slow gate is being entered."""

        def _ended(self, hook: Hook | None, ticket: Any) -> None:
            """A lease ended that was cancelled, or whose gate is closed or slow. Idempotent."""

        def _as_collector(self, function: Callable[..., object], *args: Any) -> None:
            """Call a function on behalf of a dropped lease."""

        def _fire(self, hooks: list[Hook]) -> None:
            """Run the hooks of leases that were just flagged."""

        def _cut_off(self) -> None:
            """The `with` block of a cancelled lease has been left."""

        def _lapsed(self) -> NoReturn:
            """A released lease was used."""


def _check(on_cancel: object) -> None:
    if not (on_cancel is None or callable(on_cancel)):
        raise TypeError(f"on_cancel must be callable or None, not {type(on_cancel).__name__}")


_weak = weakref.ref
_NO_BLOCK = object()


@final
class Lease(Generic[T_co]):
    """A call in flight. The resource is not destroyed until the lease is released."""

    __module__ = "lifeguard"
    __slots__ = (
        "__weakref__",
        "_cancelled",
        "_gate",
        "_handle",
        "_hook",
        "_note",
        "_ref",
        "_task",
        "_thread",
        "_view",
    )
    _cancelled: bool
    _gate: Gate
    _handle: object  # keeps the handle from being collected
    _hook: Hook | None
    _note: Any  # for audits
    _ref: _Ref | None  # None once released
    _task: object
    _thread: list[int] | None
    _view: Callable[[Lease[Any]], Any] | None  # makes what `value` gives, if not the gate's value

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle 'lifeguard.Lease' object")

    @property
    def _ticket(self) -> Any:
        """The lease's place in a Lock. It is passed to `_ended`."""
        return _baggage.get(self._ref, [None])[0]

    @_ticket.setter
    def _ticket(self, ticket: Any) -> None:
        if ticket is not None:
            self._gate._stow(self._ref)[0] = ticket

    @property
    def _held(self) -> bool:
        return self._ref in self._gate._leases

    @property
    def _is_call(self) -> bool:
        handle = self._handle
        return handle is not None and handle is not False

    @property
    def value(self) -> T_co:
        """The resource. Raises ClosedError once the lease is released."""
        value: T_co = self._gate.value
        view = self._view
        if self._ref is None:
            self._gate._lapsed()
        return value if view is None else view(self)

    @property
    def cancelled(self) -> bool:
        """Whether this call has been asked to stop."""
        return self._cancelled

    def cancel(self) -> None:
        """Ask this call to stop: set `cancelled`, and run `on_cancel` unless it has run."""
        if hooks := self._flag():
            self._gate._fire(hooks)

    def _flag(self) -> list[Hook]:
        if not self._is_call:
            return []
        self._cancelled = True
        hook = self._hook
        return [hook] if hook and self._held else []

    def branch(
        self, *, on_cancel: Callable[[], object] | None = None, handoff: bool = False
    ) -> Lease[T_co]:
        """Take a further lease for the same call, even if close has begun."""
        _check(on_cancel)
        return self._gate._branch(self, on_cancel, handoff)

    def release(self) -> None:
        """End the lease. Any thread may call this, and a second call does nothing."""
        self.__exit__(_NO_BLOCK, None, None)

    def __exit__(self, kind: object, error: object, traceback: object, /) -> None:
        gate = self._gate
        try:
            gate._leases.pop(self._ref, None)  # type: ignore[arg-type]
            if not (gate.slow or self._cancelled or _baggage):
                self._ref = self._handle = self._hook = self._task = self._view = None
                return
            self._end()
        except BaseException:
            self._end()
            raise
        if self._cancelled and kind is not _NO_BLOCK:
            gate._cut_off()

    def _end(self) -> None:
        # The hook stays if it may be running, so that every release waits for it.
        self._gate._forget(self._ref, self._hook)
        self._ref = self._handle = self._task = self._view = None
        if not self._cancelled:
            self._hook = None

    def __enter__(self) -> T_co:
        gate = self._gate
        try:
            self._thread = _thread.token
            self._task = current_task() if "asyncio" in _modules else None
            if gate.slow and self._ref is not None:
                gate._entering(self)
            value: T_co = gate.value  # `self.value`, written out to save a call
            view = self._view
            if self._ref is None:
                gate._lapsed()
            return value if view is None else view(self)
        except BaseException:
            self.release()
            raise


class Entrance(Generic[T_co]):
    """The base of Handle: the part that takes leases."""

    __slots__ = ("_node",)
    _node: Any

    def lease(
        self, *, on_cancel: Callable[[], object] | None = None, handoff: bool = False
    ) -> Lease[T_co]:
        """Begin a call, or raise ClosedError.

        `on_cancel()` interrupts this one call. `handoff=True` is for queued work: the lease has
        no holder until it is entered.
        """
        gate: Gate = self._node
        if on_cancel is None and not handoff and not gate.slow:
            lease: Lease[T_co] = Lease()  # `admit`, written out for the commonest case
            lease._gate = gate
            lease._handle = self
            lease._hook = lease._note = lease._view = None
            lease._cancelled = False
            lease._thread = _thread.token
            lease._task = current_task() if "asyncio" in _modules else None
            lease._ref = _weak(lease, gate)
            gate._leases[lease._ref] = None
        else:
            _check(on_cancel)
            if gate.slow:
                return gate._lease_slowly(self, on_cancel, handoff)
            lease = gate.admit(self, on_cancel, handoff)
        if not gate.slow:
            return lease
        lease.release()
        if not (lease._hook and lease._hook[1]):
            return gate._lease_slowly(self, on_cancel, handoff)
        lease = gate._lease_slowly(self, None, handoff)  # the hook has had its one run
        lease.cancel()
        return lease


@final
class Guard:
    """Calls `function` with each handle argument leased, and `first` too if it is not None.

    The C twin does that itself for positional arguments on plain open gates. Every other call
    goes to `slowly`, which gets the same arguments.
    """

    def __init__(
        self, function: Callable[..., Any], slowly: Callable[..., Any], first: object, /
    ) -> None:
        self._function = function
        self._slowly = slowly
        self._first = first

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._slowly(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        binds = instance is not None and hasattr(type(self._function), "__get__")
        return MethodType(self, instance) if binds else self
