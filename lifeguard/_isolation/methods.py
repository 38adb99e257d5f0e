"""Which attributes of a worker's object are methods, and what they return.

A stand-in has to know that before it calls. A plain call blocks until it has its answer, while one
that gives an awaitable or a generator must return at once, or it would block an event loop.
"""

import inspect
import re
from functools import partialmethod
from typing import Literal, TypeAlias

# The special methods that a stand-in has if its object does.
_SPECIAL = (
    "__array__",
    "__bool__",
    "__call__",
    "__contains__",
    "__delitem__",
    "__getitem__",
    "__iter__",
    "__len__",
    "__setitem__",
)

_AWAITABLE = re.compile(r"(<class ')?([\w.]+\.)?(Awaitable|Coroutine)\b")


Kind: TypeAlias = Literal["plain", "async", "stream"]


def methods_of(obj: object) -> dict[str, Kind]:
    """Those of its class. No property is read, and any other attribute is asked about when used."""
    found: dict[str, Kind] = {}
    if hasattr(type(obj), "__array_interface__"):  # which has an address in the worker
        found["__array__"] = "plain"
    for name in dir(type(obj)):
        if name.startswith("__") and name not in _SPECIAL:
            continue
        member = inspect.getattr_static(obj, name, None)
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        if isinstance(member, partialmethod):
            member = member.func
        if is_method(member):
            found[name] = "stream" if name == "__iter__" else kind_of(member)
    return found


def is_method(value: object) -> bool:
    """Whatever can be called is called in the worker, where its native code belongs."""
    return callable(value) and not isinstance(value, type)


def kind_of(method: object) -> Kind:
    if inspect.iscoroutinefunction(method):
        return "async"
    if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
        return "stream"
    try:
        returns = method.__annotations__["return"]
    except Exception:  # it has none, or from Python 3.14 one that cannot be evaluated
        return "plain"
    return "async" if _AWAITABLE.match(str(returns)) else "plain"
