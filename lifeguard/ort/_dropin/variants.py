"""Guarded classes for objects that other code has already begun to make as stock ones.

The variant of a class is a subclass that its author never asked for. So it is made without running
that class's `__init_subclass__` or metaclass, which may want arguments or keep a registry.
"""

import abc
import copyreg
import functools
import weakref
from typing import Any

# A variant refers to its class, so the id stays that class's for as long as the entry lasts.
_variants: weakref.WeakValueDictionary[tuple[int, type], type] = weakref.WeakValueDictionary()


def variant(cls: type, guarded: type) -> type:
    """Return a subclass of `cls` in which `guarded` stands just before the stock class.

    The overrides of `cls` still win, and their super() calls reach the guarded methods.
    """
    if issubclass(cls, guarded):
        return cls
    if issubclass(guarded, cls):
        return guarded
    key = id(cls), guarded
    if (made := _variants.get(key)) is None:
        made = _variants.setdefault(key, _make(cls, guarded))
    return made


variant.__module__ = "lifeguard.ort._variants"  # its name in pickles


def original(cls: type) -> type:
    """Return the class that `cls` is a variant of, or else `cls`."""
    return cls.__bases__[1] if cls in _variants.values() else cls


def _make(cls: type, guarded: type) -> type:
    namespace = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
    }
    # A mixin that is listed after the stock class would come after `guarded` too.
    stock = next(base for base in cls.__mro__ if issubclass(guarded, base))
    ahead = {name for base in cls.__mro__[: cls.__mro__.index(stock)] for name in vars(base)}
    added = set(dir(guarded)) - set(dir(stock)) - ahead
    for mixin in reversed(cls.__mro__[cls.__mro__.index(stock) :]):
        namespace.update((name, item) for name, item in vars(mixin).items() if name in added)
    namespace.pop("__slots__", None)
    new: Any = abc.ABCMeta.__new__ if isinstance(cls, abc.ABCMeta) else type.__new__
    made: type = new(_metaclass(type(cls)), cls.__name__, (_shield(stock), cls, guarded), namespace)
    return made


@functools.cache
def _shield(stock: type) -> type:
    """A first base, whose `__init_subclass__` does not pass the call on."""
    return type("Guarded", (stock,), {"__init_subclass__": lambda cls: None})


@functools.cache
def _metaclass(original: type) -> type:
    """A variant cannot be found by name, so it pickles as a call of variant()."""
    metaclass = type("Variant", (original,), {})
    copyreg.pickle(metaclass, lambda made: (variant, made.__bases__[1:]))
    return metaclass
