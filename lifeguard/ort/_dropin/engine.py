"""The value behind a guarded session's handle: a stock session that nothing else refers to.

Python cannot delete the native session; it goes with its last reference. So the engine has to be
the only lasting holder. It gives out copies of the metadata, and empties the frames of the errors
that pass through it. Every method that reaches the stock session is called under a lease.
"""

import contextlib
import ctypes
import dataclasses
import os
import traceback
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import onnxruntime
from onnxruntime import RunOptions, SessionOptions
from onnxruntime.capi._pybind_state import EPFail

from lifeguard import CallCancelledError, ForkedError, Lease, Lock, exiting

from .._backend import heap
from .._backend.call import Call, Feed, Names, Outputs
from .._backend.runner import Engine, LeasedSession
from . import descriptions
from .recipe import Recipe, Stamp, snapshot

T = TypeVar("T")

Stock: Any = onnxruntime.InferenceSession
stock_init = Stock.__init__  # as it is before install()


class StockCall(Call):
    """A call of the stock `run`, under RunOptions of its own unless the caller gave some."""

    __slots__ = ("own_options",)
    retries = True  # whether stock falls back to other providers for this kind of run

    def __init__(self, output_names: Names, input_feed: Feed, run_options: Any) -> None:
        Call.__init__(self, output_names, input_feed, run_options)
        self.own_options = RunOptions()

    def interrupt(self) -> None:
        self.own_options.terminate = True

    def execute(self, engine: "StockEngine") -> Any:
        if self.run_options is None:
            return engine.run(self, self.own_options)
        try:
            engine.borrowers.add(self)
            return engine.run(self, self.run_options)
        finally:
            engine.borrowers.discard(self)

    def invoke(self, stock: Any, options: Any) -> Any:
        return stock.run(self.output_names, self.input_feed, options)


# Making a call and its RunOptions costs a seventh of a small model's run, so `run` reuses them.
spare_calls: list[StockCall] = []
NO_FEED: Feed = {}


class LeasedStockSession(LeasedSession):
    """Its plain `run` is that of InferenceSession, written out again to save a function call."""

    _call_type = StockCall

    def __init__(self, lease: Lease[Any]) -> None:
        self._held = lease

    def run(
        self,
        output_names: Names,
        input_feed: Feed,
        run_options: Any = None,
        *,
        timeout: float | None = None,
        interruptible: bool = False,
    ) -> Outputs:
        if interruptible or timeout is not None:
            return super().run(
                output_names, input_feed, run_options, timeout=timeout, interruptible=interruptible
            )
        try:
            call = spare_calls.pop()
        except IndexError:
            call = StockCall(output_names, input_feed, run_options)
        call.output_names, call.input_feed, call.run_options = output_names, input_feed, run_options
        with self._held.branch(on_cancel=call.cancel) as engine:
            outputs: Outputs = call.perform(engine)
        if not call.stopped:
            call.input_feed = NO_FEED
            call.output_names = call.run_options = None
            spare_calls.append(call)
        return outputs


class StockEngine(Engine):
    call_type = StockCall

    def __init__(self, name: str, recipe: Recipe | None) -> None:
        self.name = name
        self.recipe = recipe  # None if the session cannot be rebuilt, and once it is destroyed
        self.metadata: dict[str, Any] | None = None  # a new one for each stock session
        self.fallback: bool | None = None  # None until the first load or the user decides
        self._stock: Any = None
        self._stamp = Stamp()  # of the model that was loaded
        self._inherited = False
        self._loading = Lock()  # held while _stock, and what describes it, is being replaced
        self._options: Any = None  # the SessionOptions that loads use
        self._options_borrowed = False
        self._load_in_flight = False
        self._load_cancelled = False
        self._interrupted = False  # whether its close found calls in flight
        self.borrowers: set[StockCall] = set()  # the runs in flight under a caller's RunOptions

    def __leased__(self, lease: Lease[Any]) -> LeasedSession:
        return LeasedStockSession(lease)

    def successor(self) -> "StockEngine":
        """Make the engine that takes this one's place in a forked child. It loads on first use."""
        engine = StockEngine(self.name, self.recipe)
        engine.metadata, engine.fallback = self.metadata, self.fallback
        engine._stamp, engine._inherited = self._stamp, self.metadata is not None
        return engine

    def apply(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Return `function(stock session, ...)`."""
        self.ensure_loaded()
        try:
            return function(self._stock, *args, **kwargs)
        except BaseException as error:
            empty_frames(error)
            raise

    def run(self, call: StockCall, options: Any) -> Any:
        """Invoke the call, with the stock package's one retry after a provider has failed."""
        if self._stock is None:
            self.ensure_loaded()
        metadata = self.metadata
        try:
            return call.invoke(self._stock, options)
        except BaseException as error:
            empty_frames(error)
            if not (
                isinstance(error, EPFail) and call.retries and self._fall_back(metadata, error)
            ):
                raise
        return self.apply(call.invoke, options)

    def _fall_back(self, failed: dict[str, Any] | None, error: Exception) -> bool:
        """Replace the stock session that `failed` describes. Return whether to try again."""
        with self._loading:
            if failed is None or self.metadata is not failed:  # another thread has done so
                return True
            if not self.fallback:
                return False
            print(f"EP Error: {error!s} using {failed['_providers']}")
            print(f"Falling back to {failed['_fallback_providers']} and retrying.")
            self.set_providers(failed["_fallback_providers"], None)
            self.fallback = False
            return True

    def load(self, model: Any, options: Any, providers: Any, provider_options: Any) -> None:
        """Load from the constructor's own arguments, so that every error is the stock one."""
        self._options_borrowed = options is not None
        self._options = SessionOptions() if options is None else options
        self._load(_construct, model, providers, provider_options)

    def set_providers(self, providers: Any, provider_options: Any) -> None:
        """Replace the stock session. Runs in flight finish on the old one, which goes with them."""
        with self._loading:
            self.ensure_loaded()
            self._load(_with_providers, providers, provider_options)
            assert self.recipe is not None  # stock refuses for a model package
            self.recipe = dataclasses.replace(
                self.recipe,
                providers=snapshot(providers),
                provider_options=snapshot(provider_options),
            )

    def adopt(self, stock: Any) -> None:
        metadata = descriptions.read(stock)
        if self.recipe is not None:
            self.recipe.options.vouch_for(stock.get_session_options())
        if self.fallback is None:
            self.fallback = stock._enable_fallback
        stock._enable_fallback = False  # the stock fallback is not safe under concurrent runs
        # Stock reads these names on every run, which is slow through the native objects.
        stock._inputs_meta = metadata["_inputs_meta"]
        stock._outputs_meta = metadata["_outputs_meta"]
        _natives.add(stock._sess)
        # In this order, a run that has read the new metadata also gets the new session.
        self._stock = stock
        self.metadata = metadata

    def ensure_loaded(self) -> None:
        if self._stock is not None and self.metadata is not None:
            return
        with self._loading:
            if self._stock is not None:
                return
            recipe = self.recipe
            if recipe is None:
                raise ForkedError(f"{self.name!r} came from a model package, and cannot reload")
            if self._inherited and recipe.stamp() != self._stamp:
                raise ForkedError(
                    f"{self.name!r} cannot reload in this forked process: {recipe.model!r} has "
                    "changed since it was loaded. Make a new session, or load it from bytes."
                )
            self._options_borrowed = recipe.options.original is not None
            self._options = recipe.options.build()
            self._load(_construct, recipe.model, recipe.providers, recipe.provider_options)

    def _load(self, build: Callable[..., Any], *args: Any) -> None:
        stamp = Stamp() if self.recipe is None else self.recipe.stamp()
        self._load_in_flight = True
        try:
            self.adopt(build(self, *args))
        except BaseException as error:
            empty_frames(error)
            if self._load_cancelled and isinstance(error, Exception):
                raise CallCancelledError(f"the load of {self.name!r} was cancelled") from error
            raise
        finally:
            self._load_in_flight = False
        self._stamp = stamp

    def cancel(self) -> None:
        """Stop what no lease's own hook can. Close repeats this until the calls have drained.

        The flags are sticky, and a caller's options may serve other sessions. So those are
        touched only at exit, when everything has to stop.
        """
        self._interrupted = True
        if exiting():
            for call in self.borrowers.copy():
                if isinstance(options := call.run_options, RunOptions):
                    options.terminate = True
        if self._load_in_flight and (exiting() or not self._options_borrowed):
            with contextlib.suppress(AttributeError):  # before onnxruntime 1.22
                stop = self._options.set_load_cancellation_flag
                self._load_cancelled = True
                stop(True)

    def destroy(self) -> None:
        stock, self._stock = self._stock, None
        self.recipe = self._options = None
        if stock is not None:
            vars(stock).clear()  # in case a debugger or profiler has kept a frame
            # Trimming takes as long as all the rest, and a close that stops runs is in a hurry.
            heap.trim_after(self._stamp.size, wait=not self._interrupted)


def _construct(engine: StockEngine, model: Any, providers: Any, provider_options: Any) -> Any:
    assert engine.recipe is not None
    stock = object.__new__(Stock)
    stock_init(stock, model, engine._options, providers, provider_options, **engine.recipe.keywords)
    return stock


def _with_providers(engine: StockEngine, providers: Any, provider_options: Any) -> Any:
    stock = object.__new__(Stock)
    vars(stock).update(vars(engine._stock))
    stock.set_providers(providers, provider_options)
    return stock


def empty_frames(error: BaseException) -> None:
    traceback.clear_frames(error.__traceback__)
    if error.__cause__ is not None:  # stock chains a failed fallback to the first failure
        traceback.clear_frames(error.__cause__.__traceback__)


# Deleting a native session in a forked child crashes, as its threads are not there. The core keeps
# the engine, but a session that set_providers replaces, here or there, is outside its reach.
_natives: weakref.WeakSet[Any] = weakref.WeakSet()


def _keep_inherited() -> None:
    for session in _natives:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited)
