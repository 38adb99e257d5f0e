"""Guarding an object whose binding belongs to someone else.

A proxy gives what the object itself would, or raises.

    forwarding            the class of a proxy, whose methods each take a lease
    family                which results are guarded; `containers` and `buffers` help
    member                freeing one object exactly once
    blocks                what leaving `with` does
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar, cast

from ..._core.arguments import runs_later, wrong_type
from ..._core.handle import Handle, HandleLike, require_handle
from ..._core.lock import Limit, Lock
from .family import Family
from .forwarding import Proxy

T = TypeVar("T")


def proxy(
    obj: T,
    *,
    close: str | None = "close",
    cancel: str | None = None,
    children: Iterable[type] = (),
    name: str | None = None,
    owner: HandleLike | None = None,
    lock: Lock | Limit | None = None,
    destroy_on: Handle[Any] | Literal["off-loop"] | None = None,
    after_fork: Literal["invalidate", "reuse"] = "invalidate",
    with_closes: bool | Mapping[type, bool] | None = None,
) -> T:
    """Make an object from another package safe to close while it is in use.

    Each method call, attribute access and step of a returned iterator holds a lease. Results of
    the `children` types become proxies that this one owns. `close` and `cancel` name the object's
    own methods; `close=None` is for an object that is freed by its last reference. With `cancel`,
    calls take turns, and a deadline stops them. `with_closes` says whether leaving `with` frees
    the object, or for each class of a mapping.
    """
    if isinstance(obj, Proxy):
        raise TypeError(f"{obj.handle.name!r} is a proxy already")
    if obj is None or isinstance(obj, type):
        raise TypeError(f"obj must be an instance to guard, not {obj!r}")
    _check_method("close", obj, close)
    _check_method("cancel", obj, cancel)
    options = {"lock": lock, "destroy_on": destroy_on, "after_fork": after_fork}
    family = Family(close, _classes(children), _by_class(with_closes, type(obj)), options)
    parent = None if owner is None else require_handle("owner", owner)
    return cast(T, family.found(obj, cancel, name, parent))


def _by_class(with_closes: object, kind: type) -> dict[type, bool]:
    if with_closes is None:
        return {}
    if isinstance(with_closes, bool):
        return {kind: with_closes}
    if not isinstance(with_closes, Mapping) or not all(
        isinstance(key, type) and isinstance(value, bool) for key, value in with_closes.items()
    ):
        raise wrong_type(
            "with_closes", "a bool, a dict from classes to bools, or None", with_closes
        )
    return dict(with_closes)


def _check_method(parameter: str, obj: object, name: object) -> None:
    if name is None:
        return
    if not isinstance(name, str):
        raise wrong_type(parameter, "the name of a method, or None", name)
    kind = type(obj).__name__
    if not callable(method := getattr(obj, name, None)):
        hint = ", or None if its last reference frees it" if parameter == "close" else ""
        raise ValueError(f"{kind} has no method {name!r}; give {parameter}= the name of one{hint}")
    if runs_later(method):
        raise TypeError(f"{kind}.{name} is a generator or async function: it would never run")


def _classes(children: Iterable[type]) -> tuple[type, ...]:
    if not isinstance(children, Iterable) or isinstance(children, str | type):
        raise wrong_type("children", "a list of classes", children)
    classes = tuple(children)
    for each in classes:
        if not isinstance(each, type):
            raise wrong_type("each of children", "a class", each)
    return classes
