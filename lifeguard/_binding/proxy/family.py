"""One proxied object, and the children and iterators that have come from it."""

from __future__ import annotations

import functools
import traceback
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, NamedTuple

from ..._core.handle import Handle
from ..._errors import ClosedError
from .forwarding import Proxy, closeable_class, iterator_class

# A proxy passes `setattr` on to its object, so its own slots are filled through their descriptors.
_set_handle, _set_member, _set_parent = (
    vars(Proxy)[slot].__set__ for slot in ("handle", "_lifeguard_member", "_lifeguard_parent")
)


class Role(NamedTuple):
    """How the objects of one type are guarded."""

    proxy_class: type[Proxy]
    close: str | None


@functools.lru_cache(maxsize=256)
def closeable_role(kind: type, close: str | None, cancel: str | None = None) -> Role:
    return Role(closeable_class(kind, close, cancel), close)


@functools.lru_cache(maxsize=256)
def _iterator_role(kind: type) -> Role:
    return Role(iterator_class(kind), None)


class Member(weakref.ref[Proxy]):
    """What the destructor knows of a proxy. Calling it gives the proxy, or None."""

    __slots__ = ("family", "last_call", "obj")
    family: Family
    obj: Any  # held so that its id is not reused; None once it is destroyed
    last_call: Callable[[Any], object] | None  # to make just before the close method


class Family:
    def __init__(
        self, close: str | None, children: tuple[type, ...], lock: Any, destroy_on: Any
    ) -> None:
        self.members: dict[int, Member] = {}  # by the object's id, as each has only one proxy
        self._close, self._children = close, children
        self._lock, self._destroy_on = lock, destroy_on
        self._roles: dict[type, Role | None] = {}
        self._attributes: dict[int, Proxy] = {}

    def add(
        self,
        obj: object,
        role: Role,
        parent: Proxy | None,
        owner: Any,
        name: str | None = None,
        cancel: Callable[[Any], object] | None = None,
    ) -> Proxy:
        def destroy(obj: Any) -> None:
            last_call = member.last_call
            member.obj = member.last_call = None
            self.members.pop(id(obj), None)
            try:
                if last_call is not None:
                    last_call(obj)
            finally:
                if close is not None:
                    getattr(obj, close)()

        proxy_class, close = role
        member = Member(proxy := proxy_class())
        member.family, member.obj, member.last_call = self, obj, None
        handle = Handle(
            obj,
            destroy,
            name=name,
            owner=owner,
            cancel=cancel,
            lock=self._lock,
            destroy_on=self._destroy_on,
            warn=parent is None and close is not None,
        )
        _set_handle(proxy, handle)
        _set_member(proxy, member)
        _set_parent(proxy, parent)
        if (first := self.members.setdefault(id(obj), member)) is not member:
            handle.detach()  # another thread was given the same object at the same time
            return _proxy_of(first, obj)
        if member.obj is None:  # the owner's close has destroyed it already
            self.members.pop(id(obj), None)
        return proxy

    def guard(self, result: Any, source: Proxy, *, is_attribute: bool = False) -> Any:
        """What the user gets for a result of `source`, on which the caller has a lease."""
        if (member := self.members.get(id(result))) is not None:
            return _proxy_of(member, result)
        try:
            role = self._roles[type(result)]
        except KeyError:
            role = self._roles[type(result)] = self._role(type(result))
        if role is None:
            return _await(result, source) if isinstance(result, Coroutine) else result
        try:
            proxy = self.add(result, role, source, source.handle)
        except BaseException as error:
            # If its last reference frees the result, that must come before the source is closed.
            del result
            traceback.clear_frames(error.__traceback__)
            raise
        if is_attribute and role.close is not None:
            self._attributes[id(result)] = proxy  # the parent has it still: no close on a drop
        return proxy

    def _role(self, kind: Any) -> Role | None:
        if issubclass(kind, Proxy | Coroutine):
            return None
        if issubclass(kind, self._children):
            names = (name for name in (self._close, "close") if name and hasattr(kind, name))
            return closeable_role(kind, next(names, None))
        is_iterator = issubclass(kind, Iterator | AsyncIterator)
        return _iterator_role(kind) if is_iterator else None


def _proxy_of(member: Member, obj: object) -> Proxy:
    if (proxy := member()) is None:
        raise ClosedError(f"this {type(obj).__name__} was closed when its proxy was dropped")
    return proxy


async def _await(coroutine: Coroutine[Any, Any, Any], source: Proxy) -> Any:
    """An async method's body runs after the call that made it has ended."""
    try:
        async with source.handle.alease():
            return source._lifeguard_member.family.guard(await coroutine, source)
    finally:
        coroutine.close()
