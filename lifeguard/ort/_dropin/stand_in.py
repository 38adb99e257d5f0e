"""Loading for a subclass that overrides the stock class's private steps, to decrypt a model, say.

Those steps must run on an object that holds the stock state, which a guarded session does not. So
they run on a stand-in: an unguarded instance of the subclass, with the session's own attributes.
Afterwards its stock state becomes the engine's session, and the rest goes back.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

from .loading import Blank, Stock
from .session import InferenceSession
from .variants import original

_STEPS = "_bind_session", "_create_inference_session", "_register_ep_custom_ops", "_reset_session"
_STOCK_ATTRIBUTES = {
    name
    for base in Stock.__mro__
    for method in filter(inspect.isfunction, vars(base).values())
    for name in method.__code__.co_names
    if name.startswith("_")
}


def loads_its_own_way(cls: type) -> bool:
    """Say so of a variant. A class with slots cannot be turned into the stock one afterwards."""
    theirs = original(cls)
    if issubclass(theirs, InferenceSession) or theirs.__basicsize__ != Stock.__basicsize__:
        return False
    return any(getattr(theirs, name, None) is not getattr(Stock, name, None) for name in _STEPS)


def stand_in_for(session: InferenceSession) -> Blank:
    return functools.partial(_stand_in, weakref.ref(session))


@contextlib.contextmanager
def _stand_in(reference: weakref.ref[InferenceSession]) -> Iterator[Any]:
    if (session := reference()) is None:
        raise RuntimeError(
            "this session's class has its own way to load, and the original has gone"
        )
    stand_in: Any = object.__new__(original(type(session)))
    state = vars(stand_in)
    state.update(vars(session))
    state.pop("_reference", None)
    try:
        yield stand_in
        for name in state.keys() - _STOCK_ATTRIBUTES:
            session.__dict__[name] = state.pop(name)
    finally:
        stand_in.__class__ = Stock  # also so that the subclass's __del__ does not run for it
