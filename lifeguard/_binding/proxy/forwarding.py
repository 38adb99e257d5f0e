"""The classes of proxies: one for each proxied type, with a method for each of that type's.

A proxy reaches its object only through a lease, and lets go of it before the lease ends. The end of
a lease may run the destructor, and an object that is freed by its last reference has to go then.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from types import MethodType, ModuleType
from typing import Any, NoReturn

from ..._core.closeable import Closeable
from ..._core.handle import Handle
from ..guarded import guarded

# Results of these types are returned with no further look.
_DATA = frozenset({type(None), bool, bytes, dict, float, int, list, str, tuple})

# These are about the proxy itself, must work once it is closed, or would lend out its memory.
_NOT_FORWARDED = frozenset(
    f"__{name}__"
    for names in [
        ("class_getitem", "del", "init", "init_subclass", "new", "sizeof", "subclasshook"),
        ("delattr", "delete", "dir", "get", "getattr", "getattribute", "set", "setattr"),
        ("copy", "deepcopy", "getstate", "reduce", "reduce_ex", "setstate"),
        ("eq", "hash", "ne", "repr"),
        ("buffer", "release_buffer"),
    ]
    for name in names
)


class Proxy:
    __slots__ = ("__weakref__", "_lifeguard_member", "_lifeguard_parent", "handle")
    handle: Handle[Any]
    _lifeguard_member: Any  # its `family.Member`
    _lifeguard_parent: Proxy | None  # a child keeps its parent from being dropped

    def __getattr__(self, name: str) -> Any:
        with self.handle.lease() as obj:
            try:
                value = getattr(obj, name)
                if type(value) in _DATA:
                    return value
                if callable(value) and _is_method(obj, name, value):
                    return MethodType(_forwarder(name), self)
                return self._lifeguard_member.family.guard(value, self, is_attribute=True)
            finally:
                obj = value = None

    def __setattr__(self, name: str, value: object) -> None:
        if name == "handle":
            raise AttributeError("the handle of a proxy cannot be replaced")
        _call_leasing_all(self, setattr, (name, value), {})

    def __delattr__(self, name: str) -> None:
        _call_leasing_all(self, delattr, (name,), {})

    def __dir__(self) -> Iterable[str]:
        return {*dir(type(self)), *dir(self.__class__)}

    def __repr__(self) -> str:
        state = "closed" if self.handle.closed else "open"
        return f"<proxy of {self.__class__.__name__} {self.handle.name!r} {state}>"

    def __reduce_ex__(self, _protocol: object) -> NoReturn:
        raise TypeError(f"the proxy {self.handle.name!r} cannot be copied or pickled")

    def __copy__(self, _memo: object = None) -> NoReturn:
        self.__reduce_ex__(None)

    __deepcopy__ = __copy__


def iterator_class(kind: type) -> type[Proxy]:
    """For an iterator that is not ours to close: even its `close` is forwarded."""
    return _make_class(kind, (Proxy,), _forwarders(kind))


def closeable_class(kind: type, close: str | None, cancel: str | None) -> type[Proxy]:
    members = _forwarders(kind)
    for name in "close", "aclose", "closed":
        members.pop(name, None)
    if close is not None:
        members[close] = Closeable.close
        # Leaving `with` on a database connection ends a transaction. On anything else it closes.
        if "__exit__" in members and not hasattr(kind, "commit"):
            members["__exit__"] = _exit_by_closing
    if cancel is not None:
        members[cancel] = _forwarder_without_lock(cancel)
    return _make_class(kind, (Proxy, Closeable), members)


def _make_class(kind: type, bases: tuple[type, ...], members: dict[str, Any]) -> type[Proxy]:
    members.pop("handle", None)
    disguise = {"__class__": property(lambda _: kind), "__doc__": kind.__doc__, "__slots__": ()}
    return type(kind.__name__, bases, members | disguise)


def _forwarders(kind: type) -> dict[str, Any]:
    bases = reversed(kind.__mro__[:-1])
    members = {name: member for base in bases for name, member in vars(base).items()}
    return {
        name: functools.update_wrapper(_forwarder(name), member, updated=())
        for name, member in members.items()
        if callable(member) and hasattr(type(member), "__get__") and name not in _NOT_FORWARDED
    }


def _is_method(obj: object, name: str, value: object) -> bool:
    """Whether a callable that the class does not have is behaviour, and not a stored function."""
    if not isinstance(getattr(value, "__self__", None), ModuleType | None):
        return True
    return inspect.isroutine(value) and inspect.getattr_static(obj, name, None) is None


def _forwarder(name: str) -> Callable[..., Any]:
    def call(obj: object, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(obj, name)(*args, **kwargs)

    def forward(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()) if kwargs else args:
            if type(argument) not in _DATA and isinstance(argument, Proxy):
                return _call_leasing_all(self, call, args, kwargs)
        with self.handle.lease() as obj:
            try:
                result = getattr(obj, name)(*args, **kwargs)
                if type(result) in _DATA:
                    return result
                return self._lifeguard_member.family.guard(result, self)
            finally:
                obj = result = None

    return forward


def _call_leasing_all(
    self: Proxy, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call `function(obj, ...)`, with each proxy among the arguments replaced by its object."""
    proxies = [each for each in (*args, *kwargs.values()) if isinstance(each, Proxy)]

    def call(obj: object, *objects: object) -> Any:
        real = dict(zip(map(id, proxies), objects, strict=True))
        result = function(
            obj,
            *[real.get(id(each), each) for each in args],
            **{key: real.get(id(each), each) for key, each in kwargs.items()},
        )
        # In a list, as it may be a coroutine that takes its own lease, which `guarded` refuses.
        return [self._lifeguard_member.family.guard(result, self)]

    return guarded(call)(self, *proxies)[0]


def _forwarder_without_lock(name: str) -> Callable[..., Any]:
    """The call that is to be interrupted holds the lock."""

    def forward(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        with self.handle._hold() as obj:
            return getattr(obj, name)(*args, **kwargs)

    return forward


def _exit_by_closing(self: Any, *exc_info: object) -> object:
    """The object's own `__exit__` frees it, so it has to wait for the other calls to end."""
    results: list[object] = []
    self._lifeguard_member.last_call = lambda obj: results.append(obj.__exit__(*exc_info))
    self.close()
    return any(results)
