"""IOBindings that belong to a guarded session, and are closed with it.

A stock binding either keeps its native session alive, or, in older versions, crashes once
that has gone. Packages make bindings with `IOBinding(session)` as often as with `io_binding()`, so
the stock constructor is wrapped to catch both. For a stock session it behaves as before.

The native binding has no lock, and only points to the arrays that are bound. So every call takes
the handle's lock, and `Bound` keeps those arrays.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from onnxruntime import IOBinding
from onnxruntime.capi._pybind_state import OrtValueVector

from lifeguard import Handle, Lock
from lifeguard._loading.errors import empty_frames

from .._backend.values import bare, copied, owned
from .calls import StockCall
from .reference import Reference
from .turns import Turns
from .variants import variant

_stock_init = IOBinding.__init__

# The methods that change one side of a binding, and the argument that lends it memory.
_CHANGES = {
    "bind_cpu_input": ("inputs", "arr_on_cpu"),
    "bind_input": ("inputs", None),
    "bind_ortvalue_input": ("inputs", "ortvalue"),
    "clear_binding_inputs": ("inputs", None),
    "bind_output": ("outputs", "buffer_ptr"),
    "bind_ortvalue_output": ("outputs", "ortvalue"),
    "clear_binding_outputs": ("outputs", None),
}

_lenders: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()  # of each vector


class Bound:
    """A stock binding, and what has to outlive it."""

    def __init__(self, session: Any, name: str, echoed: frozenset[str]) -> None:
        self.binding = object.__new__(IOBinding)
        self.session = session
        self.turns = Turns(name)
        self._echoed = echoed
        # The memory or address behind each name, or None. The order is that of the native binding.
        self._lent: dict[str, dict[str, Any]] = {"inputs": {}, "outputs": {}}
        self._echoing: list[Any] = []  # the inputs of past runs, into which outputs may point
        self._moved: set[str] = set()  # the outputs that `_share` has taken out of the arena
        _stock_init(self.binding, session)

    def apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(self.binding, *args, **kwargs)
        except BaseException as error:
            empty_frames(error)
            raise

    def note_change(self, side: str, name: str | None, memory: Any) -> None:
        """Note that a name has been bound or, with None, that the side has been cleared."""
        self.turns.note_binding(side, name)
        if name is None:
            self._lent[side].clear()
        else:
            self._lent[side][name] = memory
        if side == "outputs":
            self._moved = set() if name is None else self._moved - {name}

    def run(self, stock: Any, options: Any) -> None:
        if self.turns.is_shared:
            self.turns.check_run()
        if not self._echoed:
            stock.run_with_iobinding(self.binding, options)
            return
        inputs = [self._lent["inputs"].get(name) for name in self._echoed]
        self._echoing += inputs
        stock.run_with_iobinding(self.binding, options)
        self._echoing = inputs

    def copied_outputs(self, binding: Any) -> Any:
        self.turns.check_read()
        if not all(value.has_value() for value in _items(binding)):  # stock would crash
            raise RuntimeError(
                "an output of this binding has no value: call run_with_iobinding after binding it, "
                "and read an optional output with get_outputs"
            )
        return copied(binding.copy_outputs_to_cpu())

    def output_vector(self, binding: Any) -> Any:
        """Share the output tensors. The stock vector is a view that keeps the session alive."""
        self.turns.check_read()
        vector = OrtValueVector()
        names = list(self._lent["outputs"])
        for index, value in enumerate(_items(binding)):
            vector.push_back(self._share(names[index], value) if index < len(names) else value)
        _lenders[vector] = list(self._lent["outputs"].values())
        return vector

    def _share(self, name: str, value: Any) -> Any:
        """An output to give out. As in stock, the binding's later runs write to it.

        One that ONNX Runtime has allocated would keep the whole arena, so a copy takes its place.
        Where the next run may be another thread's, the copy is the caller's alone.
        """
        if name in self._echoed or (self._lent["outputs"][name] is None and self.turns.is_shared):
            return owned(value)
        if self._lent["outputs"][name] is not None or name in self._moved:
            return value
        copy = owned(value)
        if copy is not value:
            self.binding._iobinding.bind_ortvalue_output(name, copy)
            self._moved.add(name)
        return copy

    def output_values(self, binding: Any) -> Any:
        vector, outputs = self.output_vector(binding), binding.get_outputs()
        for index, output in enumerate(outputs):
            output._ortvalue = vector[index]  # which keeps the vector, and so the memory, alive
        for output, memory in zip(outputs, _lenders[vector], strict=False):
            output._numpy_obj = getattr(memory, "_numpy_obj", None)
        return outputs

    def destroy(self) -> None:
        vars(self.binding).clear()
        self.session = None
        self._lent.clear()
        self._echoing.clear()


def _items(binding: Any) -> list[Any]:
    vector = binding.get_outputs_as_ortvaluevector()
    return [vector[index] for index in range(len(vector))]  # iterating ends in a C++ exception


class GuardedBinding(IOBinding):  # type: ignore[misc]
    _bound: Handle[Bound]

    def copy_outputs_to_cpu(self) -> Any:
        with self._bound.lease() as bound:
            return bound.apply(bound.copied_outputs)

    def get_outputs(self) -> Any:
        with self._bound.lease() as bound:
            return bound.apply(bound.output_values)

    def get_outputs_as_ortvaluevector(self) -> Any:
        with self._bound.lease() as bound:
            return bound.apply(bound.output_vector)

    def __getattr__(self, name: str) -> Any:
        if name == "_bound" or name.startswith("__"):
            raise AttributeError(name)
        with self._bound.lease() as bound:
            return bound.apply(getattr, name)


class BindingCall(StockCall):
    retries = False

    def __init__(self, binding: Any, run_options: Any) -> None:
        super().__init__(None, {}, run_options)
        self.binding = binding

    def invoke(self, stock: Any) -> None:
        if not isinstance(self.binding, GuardedBinding):
            stock.run_with_iobinding(self.binding, self.run_options)
            return
        with self.binding._bound.lease() as bound:
            bound.run(stock, self.run_options)


def _guard(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(self: GuardedBinding, /, *args: Any, **kwargs: Any) -> Any:
        with self._bound.lease() as bound:
            return bound.apply(method, *args, **kwargs)

    return guarded


def _guard_change(method: Callable[..., Any], side: str, lender: str | None) -> Callable[..., Any]:
    parameters = list(inspect.signature(method).parameters)[1:]

    @functools.wraps(method)
    def guarded(self: GuardedBinding, /, *args: Any, **kwargs: Any) -> None:
        args = tuple(map(bare, args))
        if kwargs:
            kwargs = {name: bare(value) for name, value in kwargs.items()}
        given = dict(zip(parameters, args, strict=False), **kwargs)
        with self._bound.lease() as bound:
            bound.apply(method, *args, **kwargs)
            bound.note_change(side, given.get("name"), lender and given.get(lender))

    return guarded


@functools.wraps(_stock_init)
def _init(self: Any, session: Any) -> None:
    reference = getattr(session, "_reference", None)
    if not isinstance(reference, Reference):
        _stock_init(self, session)
        return
    owner = reference.current()
    name = f"IOBinding of {owner.name}"
    with owner.lease() as engine:
        engine.loaded()
        self._bound = Handle(
            engine.apply(Bound, name, engine.echoed),
            Bound.destroy,
            name=name,
            owner=owner,
            lock=Lock(),
            after_fork="reuse" if reference.after_fork == "reuse" else "invalidate",
            warn=False,
        )
    self.__class__ = variant(type(self), GuardedBinding)


def _guard_stock() -> None:
    for name, method in vars(IOBinding).items():
        if name in _CHANGES:
            setattr(GuardedBinding, name, _guard_change(method, *_CHANGES[name]))
        elif callable(method) and not name.startswith("_") and name not in vars(GuardedBinding):
            setattr(GuardedBinding, name, _guard(method))
    IOBinding.__init__ = _init


_guard_stock()
