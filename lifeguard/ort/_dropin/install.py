"""Guarding the sessions that other packages make.

Rebinding `onnxruntime.InferenceSession` would miss every `from onnxruntime import ...` and every
subclass that came first. So the stock class stays, and its constructor is replaced by one that
turns the new object into a guarded session. Sessions that already exist are not affected, by
install() or by uninstall().
"""

import functools
from typing import Any

from .engine import Stock, StockEngine, stock_init
from .reference import Reference
from .session import DEFAULT_NAME, InferenceSession
from .variants import variant


@functools.wraps(stock_init)
def _init(self: Any, /, *args: Any, **kwargs: Any) -> None:
    self.__class__ = variant(type(self), InferenceSession)
    InferenceSession.__init__(self, *args, **kwargs)


def _from_native(cls: type, sess: Any) -> Any:
    """Model packages make their sessions this way, without the constructor."""
    engine = StockEngine(DEFAULT_NAME, None)
    engine.adopt(_STOCK["_from_initialized_c_session"].__func__(Stock, sess))
    session: Any = object.__new__(variant(cls, InferenceSession))
    session._reference = Reference.open(engine, "reload")
    return session


_GUARDED = {"__init__": _init, "_from_initialized_c_session": classmethod(_from_native)}
_STOCK = {name: vars(Stock)[name] for name in _GUARDED if name in vars(Stock)}


def install() -> None:
    """Guard every onnxruntime.InferenceSession made from now on, including those of subclasses."""
    for name in _STOCK:
        setattr(Stock, name, _GUARDED[name])


def uninstall() -> None:
    """Undo install(). The sessions that it guarded stay guarded."""
    for name, original in _STOCK.items():
        setattr(Stock, name, original)
