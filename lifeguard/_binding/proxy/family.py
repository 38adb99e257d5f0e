"""One proxied object, and the children, parts, iterators and methods that have come from it."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterator,
    Mapping,
    MappingView,
)
from contextlib import suppress
from itertools import islice
from operator import methodcaller
from types import BuiltinMethodType, MethodType, MethodWrapperType, ModuleType
from typing import Any, NamedTuple

from ..._calls.stopper import Stopper
from ..._core.awaitables import take_lease
from ..._core.context import request_in_force
from ..._core.handle import Handle
from ..._errors import ClosedError
from . import buffers, containers
from .forwarding import CLEAN_UP, Proxy, closeable_class, plain_class
from .member import Member

# A proxy passes `setattr` on to its object, so its own slots are filled through their descriptors.
_set_handle, _set_member, _set_parent = (
    vars(Proxy)[slot].__set__ for slot in ("handle", "_lifeguard_member", "_lifeguard_parent")
)

_METHODS = (MethodType, BuiltinMethodType, MethodWrapperType, functools.partial)
_HAVE_GC = 1 << 14  # the flag of a type whose instances show what they refer to
_RELATIVES = 16  # the most that are searched for each result, which may be in a long linked list


class Role(NamedTuple):
    """How the objects of one type are guarded."""

    proxy_class: type[Proxy]
    close: str | None


@functools.lru_cache(maxsize=256)
def _closeable_role(
    kind: type, close: str | None, cancel: str | None, with_closes: bool | None
) -> Role:
    return Role(closeable_class(kind, close, cancel, with_closes), close)


@functools.lru_cache(maxsize=256)
def _plain_role(kind: type) -> Role:
    return Role(plain_class(kind), None)


class Family:
    def __init__(
        self,
        close: str | None,
        children: tuple[type, ...],
        with_closes: Mapping[type, bool],
        options: dict[str, Any],
    ) -> None:
        """`options` are the arguments of `Handle` that all the members share."""
        self.members: dict[int, Member] = {}  # by the object's id, as each has only one proxy
        self.interrupt: Callable[[], object] | None = None  # call it only under a lease
        self.owner: Callable[[], Handle[Any] | None] = type(None)  # a weak reference
        self._close, self._children, self._with_closes = close, children, with_closes
        self._options = options
        self._guards: dict[type, Callable[[Any, Proxy], Any] | None] = {}

    def found(self, obj: Any, cancel: str | None, name: str | None, owner: Any) -> Proxy:
        """Make the first proxy."""
        kind: type = type(obj)
        role = _closeable_role(kind, self._close, cancel, self._told(kind))
        proxy = self._new(obj, role, None)
        member = proxy._lifeguard_member
        if cancel is not None:
            self.interrupt = lambda: getattr(member.obj, cancel)()
        Handle.__init__(
            proxy.handle,
            obj,
            member,
            name=name,
            owner=owner,
            cancel=None if cancel is None else methodcaller(cancel),
            warn=role.close is not None,
            **self._options,
        )
        if cancel is not None:  # it hits every call, and the package may mistake whose it was
            proxy.handle._ensure_lock()
        if owner is not None:
            self.owner = weakref.ref(owner)
        self.members[id(obj)] = member
        return proxy

    def _new(self, obj: object, role: Role, parent: Proxy | None) -> Proxy:
        """A proxy whose handle has yet to be initialised."""
        proxy = role.proxy_class()
        above = None if parent is None else parent._lifeguard_member
        _set_handle(proxy, Handle.__new__(Handle))
        _set_member(proxy, Member(self, obj, role.close, proxy, above))
        _set_parent(proxy, parent)
        return proxy

    def add_plain(self, obj: object, parent: Proxy) -> Any:
        kind: type = type(obj)
        return self.add(_plain_role(kind), obj, parent)

    def add(self, role: Role, obj: object, parent: Proxy) -> Any:
        proxy = self._new(obj, role, parent)
        member, handle = proxy._lifeguard_member, proxy.handle
        try:
            Handle.__init__(handle, obj, member, owner=parent.handle, warn=False, **self._options)
        except ClosedError:
            return proxy  # a closed one: the call that made it has run, so it must not raise
        first = self.members.setdefault(id(obj), member)
        if first is not member and (other := first.proxy) is not None:
            handle.detach()  # another thread was given the same object at the same time
            member.forget()
            return other
        if member.obj is None:  # the owner's close has destroyed it already
            self.members.pop(id(obj), None)
        return proxy

    def guard(self, result: Any, source: Proxy) -> Any:
        """What the user gets for a result of `source`, on which the caller has a lease."""
        member = self.members.get(id(result))
        if member is not None and (proxy := member.proxy) is not None:
            return proxy
        try:
            guard = self._guards[type(result)]
        except KeyError:
            guard = self._guards[type(result)] = self._guard_for(type(result))
        return result if guard is None else guard(result, source)

    def _guard_for(self, kind: Any) -> Callable[[Any, Proxy], Any] | None:
        if issubclass(kind, Proxy):
            return None
        if issubclass(kind, Coroutine):
            return self._guard_coroutine
        if issubclass(kind, self._children):
            names = (name for name in (self._close, "close") if name and hasattr(kind, name))
            role = _closeable_role(kind, next(names, None), None, self._told(kind))
            return functools.partial(self.add, role)
        if issubclass(kind, Iterator | AsyncIterator | MappingView):
            return self.add_plain
        if issubclass(kind, containers.KINDS):
            return self._guard_items
        if issubclass(kind, _METHODS):
            return self._guard_method
        if buffers.may_borrow(kind):
            return self._guard_buffer
        if kind.__flags__ & _HAVE_GC and not issubclass(kind, type | ModuleType | BaseException):
            return self._guard_part
        return None

    def _told(self, kind: type) -> bool | None:
        answers = (self._with_closes[base] for base in kind.__mro__ if base in self._with_closes)
        return next(answers, None)

    def _guard_coroutine(self, coroutine: Any, source: Proxy) -> Any:
        is_clean_up = getattr(coroutine, "__name__", None) in CLEAN_UP
        return _await(coroutine, source, self.interrupt is not None and not is_clean_up)

    def _guard_items(self, container: Any, source: Proxy) -> Any:
        return containers.replaced(container, lambda item: self.guard(item, source), frozenset())

    def _guard_buffer(self, buffer: Any, source: Proxy) -> Any:
        return buffers.guard(buffer, source.handle, self.members)

    def _guard_part(self, result: Any, source: Proxy) -> Any:
        """A result that refers to what it came from, as a page to its document, may reach it.

        If nothing from there up has a close method, that reference is all the guard it needs.
        """
        line, member = [], source._lifeguard_member
        while member is not None:
            line.append(member)
            member = member.parent
        while line and line[-1].close is None:
            line.pop()
        closeable = {id(member.obj) for member in line}
        if not line or closeable.isdisjoint(map(id, _referents(result))):
            return result
        return self.add_plain(result, source)

    def _guard_method(self, method: Any, source: Proxy) -> Any:
        """A bound method may reach the resource, whatever it is bound to."""
        function, arguments = method, ()
        if isinstance(method, functools.partial):
            function, arguments = method.func, method.args
        target = getattr(function, "__self__", None)
        member = self.members.get(id(target))
        if member is not None and (proxy := member.proxy) is not None:
            if member.close is not None and method == getattr(target, member.close):
                return proxy.close
            source = proxy
        elif isinstance(target, ModuleType | Proxy | None) and not arguments:
            return method
        return self.add_plain(method, source)


def _referents(obj: object) -> Iterator[object]:
    """What is in an object's fields and attributes, and then in those of its relatives.

    They are its package's other objects, such as the group between a variable and its file.
    """
    package, relatives, seen = _package(obj), [obj], {id(obj)}
    for relative in islice(relatives, _RELATIVES):
        referents = gc.get_referents(relative)
        with suppress(AttributeError):
            referents += object.__getattribute__(relative, "__dict__").values()
        yield from referents
        if package == "builtins":  # a function would lead to its globals
            return
        for each in referents:
            is_relative = _package(each) == package and not issubclass(type(each), containers.KINDS)
            if is_relative and id(each) not in seen:
                seen.add(id(each))
                relatives.append(each)


def _package(obj: object) -> str:
    return str(type(obj).__module__).partition(".")[0]


async def _await(coroutine: Coroutine[Any, Any, Any], source: Proxy, stoppable: bool) -> Any:
    """An async method's body runs after the call that made it has ended."""
    family = source._lifeguard_member.family
    try:
        lease = await take_lease(source.handle, None)
        with lease:
            result = await (
                _stoppably(coroutine, lease, family.interrupt) if stoppable else coroutine
            )
            return family.guard(result, source)
    finally:
        coroutine.close()


async def _stoppably(coroutine: Awaitable[Any], lease: Any, interrupt: Callable[[], object]) -> Any:
    stopper = Stopper(interrupt, lease)
    with lease.branch(on_cancel=stopper.start):
        try:
            return await coroutine
        except Exception:
            if (request := request_in_force()) is not None:
                request.check()
            raise
        finally:
            stopper.end()
