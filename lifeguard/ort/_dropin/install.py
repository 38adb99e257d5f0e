"""Guarding the sessions that other packages make.

Rebinding `onnxruntime.InferenceSession` would miss every `from onnxruntime import ...` and every
subclass that came first. So the stock class stays, and its constructor is replaced by one that
turns the new object into a guarded session. Sessions that already exist are not affected, by
install() or by uninstall().

A subclass that names its base, as in `InferenceSession.run(self, ...)`, skips the guarded class. So
each stock method is also replaced, by one that sends guarded sessions back there.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from lifeguard import Handle
from lifeguard._loading.heap import Footprint

from . import natives
from .engine import StockEngine
from .loading import Stock, stock_init
from .reference import Reference
from .session import DEFAULT_NAME, InferenceSession
from .stand_in import loads_its_own_way, stand_in_for
from .variants import variant


@functools.wraps(stock_init)
def _init(self: Any, /, *args: Any, **kwargs: Any) -> None:
    # Stock ignores unknown keywords, so a subclass may pass on its own under names that we use.
    if not isinstance(kwargs.get("name", ""), str):
        del kwargs["name"]
    if "owner" in kwargs and not _is_handle(kwargs["owner"]):
        del kwargs["owner"]
    self.__class__ = variant(type(self), InferenceSession)
    if loads_its_own_way(type(self)):
        self._blank = stand_in_for(self)
    try:
        InferenceSession.__init__(self, *args, **kwargs)
    finally:
        del args, kwargs  # an error keeps this frame


def _is_handle(owner: object) -> bool:
    return isinstance(owner, Handle) or isinstance(getattr(owner, "handle", None), Handle)


def _from_native(cls: type, sess: Any) -> Any:
    """Model packages make their sessions this way, without the constructor."""
    engine = StockEngine(DEFAULT_NAME, None)
    natives.watch(sess, Footprint())
    engine.adopt(_STOCK["_from_initialized_c_session"].__func__(Stock, sess))
    session: Any = object.__new__(variant(cls, InferenceSession))
    session._reference = Reference.open(engine, "reload")
    return session


def _redirect(stock: Callable[..., Any], guarded: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (guarded if isinstance(self, InferenceSession) else stock)(self, *args, **kwargs)

    return method


_GUARDED: dict[str, Any] = {
    name: _redirect(method, getattr(InferenceSession, name))
    for name, method in inspect.getmembers(Stock, inspect.isfunction)
    if not name.startswith("_") and getattr(InferenceSession, name) is not method
}
_GUARDED["__init__"] = _init
if hasattr(Stock, "_from_initialized_c_session"):
    _GUARDED["_from_initialized_c_session"] = classmethod(_from_native)
_STOCK = {name: vars(Stock)[name] for name in _GUARDED if name in vars(Stock)}


def install() -> None:
    """Guard every onnxruntime.InferenceSession made from now on, including those of subclasses."""
    for name, method in _GUARDED.items():
        setattr(Stock, name, method)


def uninstall() -> None:
    """Undo install(). The sessions that it guarded stay guarded."""
    for name, method in _GUARDED.items():
        if name in _STOCK:
            setattr(Stock, name, _STOCK[name])
        elif vars(Stock).get(name) is method:  # the original is inherited
            delattr(Stock, name)
