"""The classes of proxies: one for each proxied type, with a method for each of that type's.

A proxy reaches its object only through a lease, and lets go of it before the lease ends. The end of
a lease may run the destructor, and an object that is freed by its last reference has to go then.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import eq
from types import AsyncGeneratorType
from typing import Any, NoReturn

from ..._calls import call
from ..._core.closeable import Closeable
from ..._core.context import current_request, run_apart
from ..._core.handle import Handle
from ..._errors import ClosedError
from ..guarded import guarded
from . import blocks
from .buffers import is_buffer
from .containers import DATA

# A deadline neither stops nor refuses these.
CLEAN_UP = frozenset({"__exit__", "__aexit__", "rollback", "close", "aclose"})

# Each gives an address that nothing would guard. NumPy then asks for `__array__`.
_ARRAY_ADDRESSES = ("__array_interface__", "__array_struct__")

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
    __slots__ = (
        "__weakref__",
        "_lifeguard_hash",
        "_lifeguard_member",
        "_lifeguard_parent",
        "handle",
    )
    handle: Handle[Any]
    _lifeguard_member: Any  # its `Member`
    _lifeguard_parent: Proxy | None  # a child keeps its parent from being dropped

    def __getattr__(self, name: str) -> Any:
        if name in _ARRAY_ADDRESSES:
            raise AttributeError(name)
        try:
            with self.handle.lease() as obj:
                try:
                    value = getattr(obj, name)
                    if name == "_as_parameter_":  # ctypes would use it after this lease has ended
                        raise TypeError(
                            f"the proxy {self.handle.name!r} cannot be passed to ctypes; wrap the "
                            "function in guarded(), or pass what proxy.handle.lease() gives"
                        )
                    return (
                        value if type(value) in DATA else _guard_attribute(self, obj, name, value)
                    )
                finally:
                    obj = value = None
        except ClosedError as error:
            blocks.explain(self, error)
            raise

    def __setattr__(self, name: str, value: object) -> None:
        if name == "handle":
            raise AttributeError("the handle of a proxy cannot be replaced")
        _call_leasing_all(self, setattr, (name, value), {})

    def __delattr__(self, name: str) -> None:
        _call_leasing_all(self, delattr, (name,), {})

    def __dir__(self) -> Iterable[str]:
        names = {*dir(type(self)), *dir(self.__class__)}
        with suppress(ClosedError):
            names.update(_call_leasing_all(self, dir, (), {}))
        return names - {"_as_parameter_"}

    def __repr__(self) -> str:
        state = "closed" if self.handle.closed else "open"
        return f"<proxy of {self.__class__.__name__} {self.handle.name!r} {state}>"

    def __reduce_ex__(self, _protocol: object) -> NoReturn:
        raise TypeError(f"the proxy {self.handle.name!r} cannot be copied or pickled")

    def __copy__(self, _memo: object = None) -> NoReturn:
        self.__reduce_ex__(None)

    __deepcopy__ = __copy__


def _guard_attribute(self: Proxy, obj: object, name: str, value: Any) -> Any:
    family = self._lifeguard_member.family
    result = family.guard(value, self)
    if result is value:  # a function that `__getattr__` has made is a method too
        needs_proxy = inspect.isfunction(value) and inspect.getattr_static(obj, name, None) is None
    else:  # a copy of a list, with proxies in it, would lose what is added to it
        needs_proxy = issubclass(type(result), list | dict | set)
    return family.add_plain(value, self) if needs_proxy else result


def plain_class(kind: type) -> type[Proxy]:
    """For an object that is not ours to close: even its `close` is forwarded."""
    members = _forwarders(kind)
    if "__call__" in members:
        members["__call__"] = _as_call_on_parent(members["__call__"])
    return _make_class(kind, (Proxy,), members)


def _as_call_on_parent(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A method that was kept in an attribute counts among its object's calls, as any other does."""

    def forward_holding(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._lifeguard_parent.handle._hold():
            return forward(self, *args, **kwargs)

    return forward_holding


def closeable_class(
    kind: type, close: str | None, cancel: str | None, with_closes: bool | None
) -> type[Proxy]:
    members = _forwarders(kind)
    for name in "close", "aclose", "closed":
        members.pop(name, None)
    if close is not None:
        for name in "close", *_names_of(kind, close):
            members[name] = blocks.closing(close)
        members["aclose"] = blocks.closing_async(close)
        for enter, leave, leaving in [
            ("__enter__", "__exit__", blocks.leaving),
            ("__aenter__", "__aexit__", blocks.leaving_async),
        ]:
            if enter in members and leave in members:
                guess = blocks.meaning(kind, leave, close, with_closes)
                members[enter] = blocks.entering(members[enter])
                members[leave] = leaving(members[leave], guess)
    if cancel is not None:
        for name in _names_of(kind, cancel):
            members[name] = _forwarder_without_lock(name)
    return _make_class(kind, (Proxy, Closeable), members)


def _names_of(kind: type, name: str) -> list[str]:
    """A method's name and its aliases."""
    methods = _methods(kind)
    aliases = [each for each, method in methods.items() if method is methods.get(name)]
    return [name, *(each for each in aliases if not each.startswith("__"))]


def _make_class(kind: type, bases: tuple[type, ...], members: dict[str, Any]) -> type[Proxy]:
    members.pop("handle", None)
    members |= {"__eq__": _equals if _defines(kind, "__eq__") else _is_same, "__hash__": _hash}
    if _defines(kind, "__repr__"):
        members.setdefault("__str__", _str)
    if is_buffer(kind):
        members |= {"__buffer__": _buffer, "__bytes__": members.get("__bytes__", _bytes)}
    if is_buffer(kind) or any(hasattr(kind, name) for name in _ARRAY_ADDRESSES):
        members["__array__"] = _array
    disguise = {"__class__": property(lambda _: kind), "__doc__": kind.__doc__, "__slots__": ()}
    # C code sees through the disguise, and its errors then show this name.
    return type(f"proxy of {kind.__name__}", bases, members | disguise)


def _defines(kind: type, name: str) -> bool:
    return any(name in vars(base) for base in kind.__mro__[:-1])


def _is_same(self: Proxy, other: object) -> object:
    """For an object that is equal only to itself. This waits for no lock."""
    with suppress(ClosedError):
        if self is other or _without_lock(self, id) == id(other):
            return True
    return NotImplemented


def _equals(self: Proxy, other: object) -> object:
    """Once it is closed, a proxy is equal only to itself."""
    try:
        return _call_leasing_all(self, eq, (other,), {})
    except ClosedError:
        return self is other


def _hash(self: Proxy) -> int:
    """It is remembered, since the proxy may still be in a set once it is closed."""
    slot = vars(Proxy)["_lifeguard_hash"]
    with suppress(AttributeError):
        return int(slot.__get__(self))
    number = object.__hash__(self)
    with suppress(ClosedError, TypeError):
        if _defines(self.__class__, "__eq__"):
            number = _call_leasing_all(self, hash, (), {})
        else:
            number = _without_lock(self, hash)
    slot.__set__(self, number)
    return number


def _without_lock(self: Proxy, function: Callable[[object], int]) -> int:
    with self.handle._hold() as obj:
        try:
            return function(obj)
        finally:
            obj = None


def _str(self: Proxy) -> Any:
    """Python would fall back on the proxy's `repr`, where the object falls back on its own."""
    try:
        return _call_leasing_all(self, str, (), {})
    except ClosedError:
        return repr(self)


def _buffer(self: Proxy, _flags: int) -> Any:
    """Python 3.11 does not call this, and raises TypeError instead."""
    return _call_leasing_all(self, memoryview, (), {})


def _bytes(self: Proxy) -> Any:
    return _call_leasing_all(self, bytes, (), {})


def _array(self: Proxy, dtype: object = None, copy: bool | None = None) -> Any:
    def convert(obj: Any) -> object:
        numpy = sys.modules["numpy"]
        array = numpy.asarray(obj, dtype) if copy is None else numpy.array(obj, dtype, copy=copy)
        return array.view() if array is obj else array

    return _call_leasing_all(self, convert, (), {})


def _methods(kind: type) -> dict[str, Any]:
    bases = reversed(kind.__mro__[:-1])
    members = {name: member for base in bases for name, member in vars(base).items()}
    return {
        name: member
        for name, member in members.items()
        if callable(member) and hasattr(type(member), "__get__") and name not in _NOT_FORWARDED
    }


def _forwarders(kind: type) -> dict[str, Any]:
    forwarders = {}
    for name, method in _methods(kind).items():
        # The call runs none of an async method's body, so it need not block the loop for a lock.
        is_async = inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)
        make = _forwarder_without_lock if is_async or kind is AsyncGeneratorType else _forwarder
        forwarders[name] = functools.update_wrapper(make(name), method, updated=())
    return forwarders


def _forwarder(name: str) -> Callable[..., Any]:
    def method(obj: object, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(obj, name)(*args, **kwargs)

    def forward_in_request(self: Proxy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in CLEAN_UP:
            return run_apart(lambda: _call_leasing_all(self, method, args, kwargs))
        interrupt = self._lifeguard_member.family.interrupt
        return _call_leasing_all(self, method, args, kwargs, interrupt)

    def forward(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if current_request.get() is not None:
                return forward_in_request(self, args, kwargs)
            for argument in (*args, *kwargs.values()) if kwargs else args:
                if issubclass(type(argument), Proxy):
                    return _call_leasing_all(self, method, args, kwargs)
            with self.handle.lease() as obj:
                try:
                    result = getattr(obj, name)(*args, **kwargs)
                    if result is obj:
                        return self
                    kind = type(result)
                    if kind in DATA or (kind is tuple and DATA.issuperset(map(type, result))):
                        return result
                    return self._lifeguard_member.family.guard(result, self)
                finally:
                    obj = result = None
        except ClosedError as error:
            blocks.explain(self, error)
            raise

    return forward


def _call_leasing_all(
    self: Proxy,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    interrupt: Callable[[], object] | None = None,
) -> Any:
    """Call `function(obj, ...)`, with each proxy among the arguments replaced by its object.

    With `interrupt`, a deadline stops it.
    """
    proxies = [each for each in (*args, *kwargs.values()) if isinstance(each, Proxy)]

    def call_raw(obj: object, *objects: object) -> Any:
        real = dict(zip(map(id, proxies), objects, strict=True))
        result = function(
            obj,
            *[real.get(id(each), each) for each in args],
            **{key: real.get(id(each), each) for key, each in kwargs.items()},
        )
        # In a list, as it may be a coroutine that takes its own lease, which `guarded` refuses.
        return [self._lifeguard_member.family.guard(result, self)]

    if interrupt is None:
        return guarded(call_raw)(self, *proxies)[0]

    def call_stoppably(*objects: object) -> Any:
        with (lease := self.handle._hold()):  # the locks are taken already
            return call(lease, lambda _: call_raw(*objects), cancel=lambda _: interrupt())

    return guarded(call_stoppably)(self, *proxies)[0]


def _forwarder_without_lock(name: str) -> Callable[..., Any]:
    """For the cancel method too, since the call that is to be interrupted holds the lock."""

    def forward(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        with self.handle._hold() as obj:
            return self._lifeguard_member.family.guard(getattr(obj, name)(*args, **kwargs), self)

    return forward
