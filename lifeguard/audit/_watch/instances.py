"""Instances of tracked classes that are still alive, and whose `close` was never called."""

import functools
import gc
import inspect
import pkgutil
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from . import births
from .births import Birth
from .kind import CannotWatch, Census, Thing
from .options import Options

_CLOSERS = ("close", "aclose")


@dataclass(eq=False)
class Instance:
    id: int
    cls: type
    birth: Birth
    reference: weakref.ref[Any] | None = None  # None if its class allows no weak references


_unclosed: dict[int, Instance] = {}  # by id, since an instance need not be hashable
_wrappers: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


class Instances(Census[Instance]):
    name = "instances"

    def __init__(self, options: Options) -> None:
        self._classes = tuple(map(_track, options.tracked))
        super().__init__(options)

    def present(self) -> set[Instance]:
        found = {each for each in list(_unclosed.values()) if issubclass(each.cls, self._classes)}
        if unsure := {each for each in found if each.reference is None}:
            classes = {each.cls for each in unsure}
            alive = {id(value) for value in gc.get_objects() if type(value) in classes}
            for each in unsure:
                if each.id not in alive:
                    found.remove(each)
                    _unclosed.pop(each.id, None)
        return found

    def describe(self, key: Instance, since: int) -> Thing | None:
        return Thing(key, f"{key.cls.__module__}.{key.cls.__qualname__}", key.birth, token=key.id)

    def examine(self, thing: Thing) -> None:
        """A class may close by other ways than `close`, such as `__exit__`, and say so."""
        with suppress(Exception):
            if thing.key.reference().closed is True:
                _unclosed.pop(thing.key.id, None)


def _track(given: type | str) -> type:
    cls = given
    if isinstance(given, str):
        try:
            cls = pkgutil.resolve_name(given)
        except Exception as error:
            raise CannotWatch(f"cannot track {given!r}: {type(error).__name__}: {error}") from None
    if not isinstance(cls, type):
        raise CannotWatch(f"cannot track {given!r}: it is not a class")
    if not any(callable(getattr(cls, name, None)) for name in _CLOSERS):
        raise CannotWatch(f"cannot track {given!r}: it has no close() method")
    try:
        _replace(cls, "__init__", _around_init)
    except TypeError:
        raise CannotWatch(
            f"cannot track {given!r}: it is written in C, and its methods cannot be wrapped; "
            "watch for what it holds, such as fds or maps"
        ) from None
    return cls


def _replace(cls: type, name: str, around: Callable[[Any], Callable[..., Any]]) -> None:
    """Wrap a method. An inherited one is still looked up at each call, in the instance's order."""
    own = vars(cls).get(name)
    if inspect.isfunction(own) and own in _wrappers:
        return

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if own is not None:
            bind = getattr(type(own), "__get__", None)
            return (own if bind is None else bind(own, self, type(self)))(*args, **kwargs)
        inherited = getattr(super(cls, self), name)
        if name == "__init__" and getattr(inherited, "__objclass__", None) is object:
            has_new = any("__new__" in vars(each) for each in type(self).__mro__[:-1])
            return None if has_new else inherited(*args, **kwargs)  # `__new__` took the arguments
        return inherited(*args, **kwargs)

    original = getattr(cls, name)
    wrapper = around(method)
    if inspect.iscoroutinefunction(original):
        wrapper = _as_coroutine_function(wrapper)
    aliases = [key for key, value in vars(cls).items() if own is not None and value is own]
    for alias in {name, *aliases}:
        setattr(cls, alias, functools.wraps(original)(wrapper))
    _wrappers.add(wrapper)


def _as_coroutine_function(function: Callable[..., Any]) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return await function(*args, **kwargs)

    return wrapper


def _around_init(init: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not births.recording:
            return init(self, *args, **kwargs)
        _note(self)
        try:
            return init(self, *args, **kwargs)
        except BaseException:
            _unclosed.pop(id(self), None)
            raise

    return wrapper


def _note(value: object) -> None:
    cls, key = type(value), id(value)
    for name in _CLOSERS:  # a subclass's own `close` need not call its base's
        if inspect.isroutine(getattr(cls, name, None)):
            definer = next(each for each in cls.__mro__ if name in vars(each))
            with suppress(TypeError):
                _replace(
                    definer if inspect.isfunction(vars(definer)[name]) else cls, name, _around_close
                )
    _unclosed[key] = instance = Instance(key, cls, births.note())
    with suppress(TypeError):
        instance.reference = weakref.ref(value, lambda _, pop=_unclosed.pop: pop(key, None))  # type: ignore[misc]


def _around_close(close: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        _unclosed.pop(id(self), None)
        return close(self, *args, **kwargs)

    return wrapper
