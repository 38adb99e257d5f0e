"""IOBindings that belong to a guarded session, and are closed with it.

A stock binding either keeps its native session alive, or, in older versions, crashes once
that has gone. Packages make bindings with `IOBinding(session)` as often as with `io_binding()`, so
the stock constructor is wrapped to catch both. For a stock session it behaves as before.
"""

import functools
from collections.abc import Callable
from typing import Any

from onnxruntime import IOBinding
from onnxruntime.capi._pybind_state import OrtValueVector

from lifeguard import Handle

from .engine import empty_frames
from .reference import Reference
from .variants import variant

_stock_init = IOBinding.__init__


class Bound:
    """A stock binding, and the stock session that has to outlive it."""

    def __init__(self, session: Any) -> None:
        self.binding = object.__new__(IOBinding)
        self.session = session
        _stock_init(self.binding, session)

    def apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(self.binding, *args, **kwargs)
        except BaseException as error:
            empty_frames(error)
            raise

    def destroy(self) -> None:
        vars(self.binding).clear()
        self.session = None


class GuardedBinding(IOBinding):  # type: ignore[misc]
    _bound: Handle[Bound]

    def get_outputs(self) -> Any:
        with self._bound.lease() as bound:
            return bound.apply(_outputs)

    def get_outputs_as_ortvaluevector(self) -> Any:
        with self._bound.lease() as bound:
            return bound.apply(_output_vector)

    def __getattr__(self, name: str) -> Any:
        if name == "_bound" or name.startswith("__"):
            raise AttributeError(name)
        with self._bound.lease() as bound:
            return bound.apply(getattr, name)


def _output_vector(binding: Any) -> Any:
    """Share the output tensors. The stock vector is a view that keeps the session alive."""
    vector = OrtValueVector()
    for value in binding.get_outputs_as_ortvaluevector():
        vector.push_back(value)
    return vector


def _outputs(binding: Any) -> Any:
    outputs = binding.get_outputs()
    for output, value in zip(outputs, _output_vector(binding), strict=True):
        output._ortvalue = value
    return outputs


def _guard(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(self: GuardedBinding, /, *args: Any, **kwargs: Any) -> Any:
        with self._bound.lease() as bound:
            return bound.apply(method, *args, **kwargs)

    return guarded


@functools.wraps(_stock_init)
def _init(self: Any, session: Any) -> None:
    reference = getattr(session, "_reference", None)
    if not isinstance(reference, Reference):
        _stock_init(self, session)
        return
    owner = reference.current()
    with owner.lease() as engine:
        self._bound = Handle(
            engine.apply(Bound),
            Bound.destroy,
            name=f"IOBinding of {owner.name}",
            owner=owner,
            after_fork="reuse" if reference.after_fork == "reuse" else "invalidate",
            warn=False,
        )
    self.__class__ = variant(type(self), GuardedBinding)


for _name, _method in vars(IOBinding).items():
    if callable(_method) and not _name.startswith("_") and _name not in vars(GuardedBinding):
        setattr(GuardedBinding, _name, _guard(_method))
IOBinding.__init__ = _init
