"""The public face of a node."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from types import FunctionType
from typing import (
    Any,
    ClassVar,
    Generic,
    Literal,
    NoReturn,
    Protocol,
    SupportsIndex,
    TypeAlias,
    TypeVar,
)

from .._gate import Lease, gate
from .._gate.terms import CALLBACK, DETACHED, DONE, TRANSFERRED
from . import edges
from .arguments import RUNS_LATER, check_function, choose, wrong_type
from .awaitables import AsyncLease, take_lease
from .callback import callback
from .cancel import cancel_each
from .closeable import Closeable
from .guards import as_destructor, is_foreign, libraries_of
from .heirs import dependant, destroy_notification, heir_of
from .link import Status, link
from .lock import AnyLock, Limit, Lock
from .node import Node, ScopeNode, ServiceNode, ShareNode, find_handle, require_node
from .node import owned as owned_by
from .options import OFF_LOOP, PLAIN, QUIET, Dispatcher, Options, StatusFunctions
from .pointers import own_value, taking_whole
from .policy import lease_without_lock
from .view import OWN_VALUE, view

T_co = TypeVar("T_co", covariant=True)


class HasHandle(Protocol[T_co]):
    @property
    def handle(self) -> Handle[T_co]: ...


HandleLike: TypeAlias = "Handle[Any] | HasHandle[Any]"


class Handle(gate.BaseHandle[T_co], Closeable, Generic[T_co]):
    """One counted reference to a native resource.

    `destroy(value)` runs once, when the resource is closed and nothing leases or refers to it.
    Closing `owner` closes this handle too; closing one of `needs` does not. Both are destroyed
    after it.
    """

    __module__ = "lifeguard"
    __slots__ = ()
    _node: Node
    _node_type: ClassVar[type[Node]] = Node

    def __init__(
        self,
        value: T_co,
        destroy: Callable[..., object] | None,
        *,
        name: str | None = None,
        owner: HandleLike | None = None,
        needs: Iterable[HandleLike] = (),
        cancel: Callable[[T_co], object] | None = None,
        status: StatusFunctions | None = None,
        lock: Lock | Limit | None = None,
        destroy_on: Handle[Any] | Literal["off-loop"] | None = None,
        after_fork: Literal["invalidate", "reuse"] = "invalidate",
        at_exit: Literal["destroy", "leak"] = "destroy",
        warn: bool = True,
    ) -> None:
        if type(value) is not int:
            value = own_value(value)
            if destroy is not None and type(destroy) is not FunctionType:
                _refuse_second_owner(value, destroy)
        parent = None if owner is None else require_node("owner", owner)
        needed = () if needs == () else _needs(needs)
        label = type(value) if name is None else _name(name)
        if not (lock is None or isinstance(lock, AnyLock)):
            raise wrong_type("lock", "a lifeguard.Lock, a lifeguard.Limit or None", lock)
        reuse = after_fork != "invalidate" and choose(
            "after_fork", after_fork, "invalidate", "reuse"
        )
        if type(destroy) is FunctionType:
            if destroy.__code__.co_flags & RUNS_LATER:
                check_function("destroy", destroy)
        elif destroy is not None:
            destroy, library = as_destructor(destroy, 1 if status is None else 2)
            if library is not None and library._node not in needed:
                needed += (library._node,)

        if cancel is None and status is None and destroy_on is None and at_exit == "destroy":
            options = PLAIN if warn else QUIET
        else:
            destroy, options, needed = _with_options(
                destroy, parent, needed, cancel, status, destroy_on, at_exit, bool(warn)
            )
        node = self._node_type(value, destroy, label, options)
        if lock is not None:
            node.lock = lock
        elif parent is not None and parent.lock is not None:
            node.take_lock_of(parent)
        if options.dispatcher is not None:
            node.dispatched = True
        if reuse:
            node.reuse = True
        link(self, node, parent, needed)

    def _roots(self) -> list[Node]:
        return [self._node]

    def alease(
        self, *, on_cancel: Callable[[], object] | None = None, timeout: float | None = None
    ) -> AsyncLease[T_co]:
        """A lease for `async with`, which waits for the handle's lock without blocking the loop.

        Raises DeadlineError if that takes more than `timeout` seconds.
        """
        return AsyncLease(partial(take_lease, self), on_cancel, timeout)

    def share(self, *, owner: HandleLike | None = None, name: str | None = None) -> Handle[T_co]:
        """Make another reference to the resource, with its own owner and its own leases."""
        source, resource = self._node, self._node.resource
        parent = None if owner is None else require_node("owner", owner)
        like = resource.options
        options = Options(warn=like.warn, on_use=like.on_use)
        node = ShareNode(source.value, None, source.name if name is None else _name(name), options)
        node.lock, node.reuse, node.tracked = resource.lock, resource.reuse, resource.tracked
        if source.closed:
            raise source.refusal()
        share: Handle[T_co] = Handle.__new__(Handle)
        link(share, node, parent, (resource,), (source,) if parent is None else (source, parent))
        return share

    def cancel(self, *, owned: bool = False) -> None:
        """Cancel each current lease on this reference, and with `owned` on all that it owns.

        Everything stays open.
        """
        cancel_each(list(owned_by([self._node]))[::-1] if owned else [self._node])

    def detach(self) -> T_co:
        """Close the handle and return the value, whose destructor will never run.

        Raises BusyError, and changes nothing, if anything else refers to the resource or another
        thread has a lease on it.
        """
        value: T_co = edges.detach(self._node)
        return value

    def keep(self, key: Hashable, obj: object) -> None:
        """Keep a buffer or callback alive until after the destructor.

        An object replaced under its key lives until the current leases end, so call this after C
        has been given the new one.
        """
        if find_handle(obj) is not None:
            raise TypeError("keep() does not order destruction; use needs=[...] or need()")
        edges.keep(self._node, key, obj)

    def need(self, key: Hashable, other: HandleLike | None) -> None:
        """Make `other` outlive this resource, in place of the need under the same key.

        None removes that need. The former one lasts until the current leases end. A cycle raises
        ValueError.
        """
        edges.need(self._node, key, None if other is None else require_node("other", other))

    def transfer(self, *, to: HandleLike) -> None:
        """Say that C has given the resource to `to`, which is now its owner and will free it.

        Its own destructor never runs. What it keeps or needs lasts until `to` is destroyed.
        """
        edges.transfer(self._node, require_node("to", to))

    def view(
        self, nbytes: SupportsIndex, *, address: object = OWN_VALUE, readonly: bool = False
    ) -> memoryview:
        """The native memory at `address`, or else at the handle's value, without a copy.

        `close()` does not wait for it. The destructor does, and for each slice or array made of it.
        """
        return view(self, nbytes, address, readonly)

    def callback(
        self,
        ctype: Any,
        function: Callable[..., Any] | None = None,
        *,
        error: object = None,
        destroy_notify: bool = False,
    ) -> Any:
        """A pointer through which C can call `function`, under a lease, from any thread.

        `ctype` is a ctypes prototype or a cffi function type. If the function raises or cannot
        run, C gets `error`, or else zero, and the guarded call on that thread raises.

        `destroy_notify=True`, in place of a function, is for an object that C counts references
        to. What the handle keeps, needs and calls back then lasts until C calls this pointer.
        """
        if not destroy_notify:
            return callback(self, self._node.resource, self._pinner(), ctype, function, error)
        if function is not None or error is not None:
            raise TypeError("destroy_notify=True takes the place of a function and of error=")
        return destroy_notification(self, ctype)

    def _dependant(self) -> object:
        """An object that puts the destructor off until it is dropped. Call this under a lease."""
        return dependant(f"view of {self.name}", (self._node,))

    def _ensure_lock(self) -> None:
        """Give a new handle a Lock, unless it was given a lock or has taken its owner's."""
        if self._node.lock is None:
            self._node.lock = Lock()

    def _pinner(self) -> Callable[[], Lease[T_co] | None]:
        """A function that pins the resource for a callback, and does not keep the handle alive."""
        return partial(_pin_for_callback, self._node.resource)

    def _hold(self) -> Lease[T_co]:
        """A lease that does not take the lock, even when it is entered."""
        lease: Lease[T_co] = lease_without_lock(self)
        return lease

    def _refusal(self, subject: str = "") -> BaseException:
        """The error for whoever finds it closed."""
        return self._node.refusal(subject)

    def _name_after_class(self) -> None:
        """For a subclass whose value would give a name that means nothing to users."""
        self._node.label = type(self)

    @property
    def name(self) -> str:
        return self._node.name

    @property
    def closed(self) -> bool:
        return self._node.closed

    @property
    def destroyed(self) -> bool:
        """Whether the resource's destructor has run, or that of what it was transferred to."""
        resource = self._node.resource
        while resource.skip == TRANSFERRED:
            resource = resource.owner.resource
        return resource.state == DONE and not resource.skip

    @property
    def forked(self) -> bool:
        """Whether this process inherited the handle, still open, through fork."""
        return self._node.forked

    @property
    def refs(self) -> int:
        """The resource's open references, plus its undestroyed children and dependants."""
        resource = self._node.resource
        references = [resource]
        references += [n for n in resource.dependants() if n.is_share and n.resource is resource]
        users = {user for node in references for user in node.dependants()}
        return sum(not node.closed for node in references) + len(users.difference(references))

    @property
    def leases(self) -> int:
        """The number of leases on this reference."""
        return self._node.calls()

    def __repr__(self) -> str:
        if not hasattr(self, "_node"):
            return object.__repr__(self)
        state = "destroyed" if self.destroyed else "closed" if self.closed else "open"
        return f"<{type(self).__name__} {self.name!r} {'forked' if self.forked else state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self.name!r} cannot be copied or pickled; use share() for another reference"
        )


class Scope(Handle[None]):
    """A handle that only owns. It keeps what it owns alive, and closes it newest first."""

    __module__ = "lifeguard"
    __slots__ = ()

    def __init__(self, name: str | None = None, *, owner: HandleLike | None = None) -> None:
        node = ScopeNode(None, None, type(self) if name is None else _name(name), PLAIN)
        node.keeps_alive = True
        parent = None if owner is None else require_node("owner", owner)
        if parent is not None:
            node.take_lock_of(parent)
        link(self, node, parent, ())


class Service(Handle[T_co]):
    """A handle that does not take its owner's Lock."""

    __slots__ = ()
    _node_type = ServiceNode


def require_handle(parameter: str, obj: object) -> Handle[Any]:
    require_node(parameter, obj)
    handle: Handle[Any] = find_handle(obj)
    return handle


def _refuse_second_owner(value: object, destroy: object) -> None:
    if is_foreign(destroy) and (other := find_handle(value)) is not None:
        raise TypeError(
            f"the value is the handle {other.name!r}, so this destructor would free what that "
            "handle frees too; use share() for another reference, or detach() to take it over"
        )


def _pin_for_callback(node: Node) -> Lease[Any] | None:
    """Pin the node, or else whatever has taken over from it."""
    while (pin := gate.admit(node, CALLBACK)) is None:
        heir = heir_of(node)
        if heir is not None:
            node = heir
        elif node.skip == TRANSFERRED:
            node = node.owner.resource
        else:
            return gate.admit(None, CALLBACK) if node.skip == DETACHED else None
    return pin


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise wrong_type("name", "a string or None", name)
    return name


def _needs(needs: object) -> tuple[Node, ...]:
    if not isinstance(needs, list | Iterable) or isinstance(needs, str):
        raise wrong_type("needs", "a list of handles", needs)
    return tuple({require_node("each of needs", need): None for need in needs})


def _with_options(
    destroy: Callable[..., object] | None,
    owner: Node | None,
    needed: tuple[Node, ...],
    cancel: Callable[[Any], object] | None,
    kind: object,
    destroy_on: object,
    at_exit: object,
    warn: bool,
) -> tuple[Callable[..., object] | None, Options, tuple[Node, ...]]:
    """The destructor, options and needs of a handle that has the rarer arguments."""
    functions: list[object] = [cancel]
    if cancel is not None:
        check_function("cancel", cancel)
        cancel = taking_whole(cancel)
    dispatcher, pool = _dispatcher(destroy_on)
    leak = choose("at_exit", at_exit, "destroy", "leak")
    status = None
    if kind is not None:
        if not isinstance(kind, StatusFunctions):
            raise wrong_type("status", "a StatusKind or None", kind)
        if destroy is None:
            raise ValueError("status is for the destructor, and destroy is None")
        status = Status(kind, destroy)
        functions += kind._functions
    libraries = [library._node for library in libraries_of(functions)]
    needed = tuple(dict.fromkeys([*needed, *libraries, *pool]))
    if status is None:
        return destroy, Options(cancel, None, dispatcher, leak, warn), needed
    status.create([*needed] if owner is None else [owner, *needed])
    return status.destroy, Options(cancel, status.free, dispatcher, leak, warn), needed


def _dispatcher(destroy_on: object) -> tuple[Dispatcher | None, list[Node]]:
    """Where the destructor is to run, and the pool that it therefore needs."""
    if destroy_on is None or isinstance(destroy_on, Dispatcher):
        return destroy_on, []
    if isinstance(destroy_on, str):
        if destroy_on != "off-loop":
            raise ValueError(f"destroy_on must be a ThreadPool or 'off-loop', not {destroy_on!r}")
        return OFF_LOOP, []
    pool = find_handle(destroy_on)
    if not isinstance(dispatcher := getattr(pool, "_workers", None), Dispatcher):
        raise wrong_type("destroy_on", "a lifeguard.ThreadPool, 'off-loop' or None", destroy_on)
    return dispatcher, [pool._node]
