"""The public face of a node."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Hashable, Iterable
from functools import partial
from math import inf
from typing import (
    Any,
    ClassVar,
    Generic,
    Literal,
    NoReturn,
    Protocol,
    Self,
    SupportsIndex,
    TypeAlias,
    TypeVar,
)

from .._gate import Entrance, Guard
from .._wrapping.callback import callback
from .._wrapping.view import view
from .cancel import cancel_calls
from .close import aclose, close
from .detach import detach
from .keep import keep
from .link import link
from .lock import Lock
from .node import DONE, PROCESS, Fate, Node, ScopeNode, ShareNode, kept
from .options import (
    OFF_LOOP,
    PLAIN,
    Options,
    Place,
    StatusFunctions,
    choose,
    own_value,
    runs_later,
    seconds,
    wrong_type,
)

T_co = TypeVar("T_co", covariant=True)


class HasHandle(Protocol[T_co]):
    @property
    def handle(self) -> Handle[T_co]: ...


HandleLike: TypeAlias = "Handle[Any] | HasHandle[Any]"


class Closeable:
    """A base that gives a class with a `handle` attribute the close methods of that handle."""

    __module__ = "lifeguard"
    __slots__ = ()

    def _nodes_to_close(self) -> list[Node]:
        return [require_handle("a Closeable", self)._node]

    @property
    def closed(self) -> bool:
        """Whether close has begun on this reference."""
        return require_handle("a Closeable", self)._node.closed

    def close(
        self, *, cancel: bool = True, wait: bool = True, timeout: float | None = None
    ) -> None:
        """Refuse new calls on this and all it owns, cancel and drain the rest, then destroy.

        `cancel=False` lets calls finish. `wait=False` returns at once, as does a close by a thread
        that holds one of the leases. `timeout` raises BusyError. In each case the last lease out
        finishes the job. Raises DestroyError if destructors failed.
        """
        limit = inf if timeout is None else seconds(timeout)
        close(self._nodes_to_close(), cancel, wait, limit)

    def aclose(
        self, *, cancel: bool = True, timeout: float | None = None
    ) -> Coroutine[Any, Any, None]:
        """Like `close`, without blocking the event loop. A task never waits for its own lease."""
        return _aclose(self, cancel, seconds(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


async def _aclose(closeable: Closeable, cancel: bool, timeout: float) -> None:
    await aclose(closeable._nodes_to_close(), cancel, timeout)


class Handle(Entrance[T_co], Closeable, Generic[T_co]):
    """One counted reference to a native resource.

    `destroy(value)` runs once, when the resource is closed and nothing leases or refers to it.
    Closing `owner` closes this handle too; closing one of `needs` does not. Both are destroyed
    after it.
    """

    __module__ = "lifeguard"
    __slots__ = ("__weakref__",)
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
        lock: Lock | None = None,
        destroy_on: Handle[Any] | Literal["off-loop"] | None = None,
        after_fork: Literal["invalidate", "reuse"] = "invalidate",
        at_exit: Literal["destroy", "leak"] = "destroy",
        warn: bool = True,
    ) -> None:
        if type(value) is not int:
            value = own_value(value)
        if destroy is not None and (not callable(destroy) or runs_later(destroy)):
            raise _not_a_plain_function("destroy", destroy)
        if owner is not None:
            owner = require_handle("owner", owner)
        options = PLAIN
        needed: tuple[Node, ...] = ()
        if not (
            cancel is None
            and status is None
            and lock is None
            and destroy_on is None
            and needs == ()
            and after_fork == "invalidate"
            and at_exit == "destroy"
            and warn
            and type(destroy) not in _MAY_CALL_LIBRARY
        ):
            options = _options(destroy, cancel, status, lock, destroy_on, after_fork, at_exit, warn)
            needed = _needs(needs, destroy_on, [destroy, cancel], status)
        label = type(value) if name is None else _name(name)
        parent = PROCESS if owner is None else owner._node
        node = self._node_type(value, destroy, label, parent, needed, options)
        if lock is not None:
            node.slow = True
        link(self, node, owner, status)

    def _nodes_to_close(self) -> list[Node]:
        return [self._node]

    def share(self, *, owner: HandleLike | None = None, name: str | None = None) -> Handle[T_co]:
        """Make another reference to the resource, with its own owner and its own leases."""
        node, resource = self._node, self._node.resource
        parent = None if owner is None else require_handle("owner", owner)
        label = node.name if name is None else _name(name)
        share: Handle[T_co] = Handle.__new__(Handle)
        with node.pin():
            if node.is_taken() or node.closed:
                raise node.refusal()
            like = resource.options
            options = Options(lock=like.lock, reuse=like.reuse, warn=like.warn, on_use=like.on_use)
            above = PROCESS if parent is None else parent._node
            record = ShareNode(node.value, None, label, above, (resource,), options)
            record.slow = like.lock is not None or like.on_use is not None
            link(share, record, parent, source=node)
        return share

    def cancel(self) -> None:
        """Cancel each current lease on this reference. The handle stays open."""
        cancel_calls(self._node)

    def detach(self) -> T_co:
        """Close the handle and return the value, whose destructor will never run.

        Raises BusyError, and changes nothing, if anything else refers to the resource or another
        thread has a lease on it.
        """
        value: T_co = detach(self._node)
        return value

    def keep(self, key: Hashable, obj: object) -> None:
        """Keep a buffer or callback alive until after the destructor.

        An object replaced under its key lives until the current leases end, so call this after C
        has been given the new one.
        """
        if find_handle(obj) is not None:
            raise TypeError("keep() does not order destruction; pass handles in needs=[...]")
        keep(self._node, key, obj)

    def view(
        self, nbytes: SupportsIndex, *, address: object = None, readonly: bool = False
    ) -> memoryview:
        """The native memory at `address`, or else at the handle's value, without a copy.

        `close()` does not wait for it. The destructor does, and for each slice or array made of it.
        """
        name = f"view of {self.name}"
        dependant = partial(Handle, 0, None, name=name, needs=[self], at_exit="leak", warn=False)
        return view(self, dependant, nbytes, address, readonly)

    def callback(self, ctype: Any, function: Callable[..., Any]) -> Any:
        """A pointer through which C can call `function`, under a lease, from any thread.

        `ctype` is a ctypes prototype or a cffi function type. A bound method is held weakly. If
        the function raises, or once the resource is destroyed, the call returns zero.
        """
        return callback(self, self._pinner(), ctype, function)

    def _pinner(self) -> Callable[[], Any]:
        node = self._node.resource

        def pin() -> Any:
            return None if node.stage == DONE and node.fate is None else node.pin()

        return pin

    def _kept(self) -> object:
        return kept.setdefault(self._node.resource, {})

    @property
    def name(self) -> str:
        return self._node.name

    @property
    def closed(self) -> bool:
        return self._node.closed

    @property
    def destroyed(self) -> bool:
        """Whether the resource's destructor has run."""
        resource = self._node.resource
        return resource.stage == DONE and resource.fate is None

    @property
    def forked(self) -> bool:
        """Whether this process inherited the handle, still open, through fork."""
        return self._node.fate is Fate.INHERITED

    @property
    def refs(self) -> int:
        """The resource's open references, plus its undestroyed children and dependants."""
        resource = self._node.resource
        references = [resource]
        references += [n for n in list(resource.holds) if n.is_share and n.resource is resource]
        users = {user for node in references for user in list(node.holds) if user.stage != DONE}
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
    __slots__ = ("_owned",)

    def __init__(self, name: str | None = None, *, owner: HandleLike | None = None) -> None:
        label = type(self) if name is None else _name(name)
        parent = None if owner is None else require_handle("owner", owner)
        self._owned: dict[Node, Handle[Any]] = {}
        above = PROCESS if parent is None else parent._node
        link(self, ScopeNode(None, None, label, above, (), PLAIN), parent)


def find_handle(obj: object) -> Handle[Any] | None:
    """The handle that an object is or has. The C gate has a twin of this."""
    if isinstance(obj, Handle):
        return obj
    if type(obj).__module__ == "_cffi_backend":  # an attribute would be read through the pointer
        return None
    handle = getattr(obj, "handle", None)
    return handle if isinstance(handle, Handle) else None


def require_handle(parameter: str, obj: object) -> Handle[Any]:
    if (handle := find_handle(obj)) is None:
        raise wrong_type(parameter, "a handle, or an object with one as .handle", obj)
    return handle


_MAY_CALL_LIBRARY = (Guard, partial)


def libraries_of(functions: Iterable[object]) -> list[Handle[Any]]:
    """The Library of each of these that is a Library's function."""
    found = []
    for function in functions:
        while isinstance(function, partial):
            function = function.func
        if isinstance(function, Guard) and isinstance(function._first, Handle):
            found.append(function._first)
    return found


def _not_a_plain_function(parameter: str, given: object) -> TypeError:
    if callable(given):
        return TypeError(f"{parameter} cannot be a generator or async function: it would never run")
    return wrong_type(parameter, "callable or None", given)


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise wrong_type("name", "a string or None", name)
    return name


def _options(
    destroy: object,
    cancel: Callable[[Any], object] | None,
    status: object,
    lock: Lock | None,
    destroy_on: object,
    after_fork: object,
    at_exit: object,
    warn: bool,
) -> Options:
    if cancel is not None and (not callable(cancel) or runs_later(cancel)):
        raise _not_a_plain_function("cancel", cancel)
    if not (lock is None or isinstance(lock, Lock)):
        raise wrong_type("lock", "a lifeguard.Lock or None", lock)
    if not (status is None or isinstance(status, StatusFunctions)):
        raise wrong_type("status", "a StatusKind or None", status)
    if status is not None and destroy is None:
        raise ValueError("status is for the destructor, and destroy is None")
    place: Place | None = getattr(find_handle(destroy_on), "_place", None)
    if isinstance(destroy_on, Place):
        place = destroy_on
    elif isinstance(destroy_on, str):
        if destroy_on != "off-loop":
            raise ValueError(f"destroy_on must be a ThreadPool or 'off-loop', not {destroy_on!r}")
        place = OFF_LOOP
    elif destroy_on is not None and not isinstance(place, Place):
        raise wrong_type("destroy_on", "a lifeguard.ThreadPool, 'off-loop' or None", destroy_on)
    reuse = choose("after_fork", after_fork, "invalidate", "reuse")
    leak = choose("at_exit", at_exit, "destroy", "leak")
    return Options(cancel, None, lock, place, reuse, leak, bool(warn))


def _needs(
    needs: object, destroy_on: object, functions: list[object], status: StatusFunctions | None
) -> tuple[Node, ...]:
    """The needs that were named, and those that the other arguments imply."""
    if not isinstance(needs, Iterable) or isinstance(needs, str):
        raise wrong_type("needs", "a list of handles", needs)
    if status is not None:
        functions += status._functions
    handles = [require_handle("each of needs", need) for need in needs] + libraries_of(functions)
    if (pool := find_handle(destroy_on)) is not None:
        handles.append(pool)
    return tuple(dict.fromkeys(handle._node for handle in handles))
