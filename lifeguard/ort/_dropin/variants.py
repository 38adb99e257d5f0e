"""Guarded classes for objects that other code has already begun to make as stock ones."""

import copyreg

_variants: dict[tuple[type, type], type] = {}


def variant(cls: type, guarded: type) -> type:
    """Return a subclass of `cls` in which `guarded` stands just before the stock class.

    The overrides of `cls` still win, and their super() calls reach the guarded methods.
    """
    if issubclass(cls, guarded):
        return cls
    if issubclass(guarded, cls):
        return guarded
    return _variants.get((cls, guarded)) or _variants.setdefault(
        (cls, guarded), _make(cls, guarded)
    )


variant.__module__ = "lifeguard.ort._variants"  # its name in pickles


def _make(cls: type, guarded: type) -> type:
    namespace = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
    }
    # A variant cannot be found by name, so it has a metaclass that pickles as a call of variant().
    metaclass = type("Variant", (type(cls),), {})
    copyreg.pickle(metaclass, lambda made: (variant, made.__bases__))
    made: type = metaclass(cls.__name__, (cls, guarded), namespace)
    return made
