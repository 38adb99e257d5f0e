"""The stock session's ways to run a model, as calls that can be stopped."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from typing import Any, Protocol

import numpy as np
from onnxruntime import OrtValue, RunOptions

from lifeguard import Handle, Lease, submit

from .._backend.call import Call, Feed, Names, Outputs
from .._backend.runner import LeasedSession
from .values import owned

_log = logging.getLogger("lifeguard")


class Engine(Protocol):
    """What a call needs of the engine that it runs on, which is a `StockEngine`."""

    name: str
    output_names: list[str]
    echoed: frozenset[str]
    borrowers: set[StockCall]

    def loaded(self) -> Any: ...

    def execute(self, call: StockCall, options: Any) -> Any: ...


class StockCall(Call):
    """A call of the stock `run`, under RunOptions of its own unless the caller gave some."""

    __slots__ = ("own_options",)
    retries = True  # whether stock falls back to other providers for this kind of run

    def __init__(self, output_names: Names, input_feed: Feed, run_options: Any) -> None:
        Call.__init__(self, output_names, input_feed, run_options)
        self.own_options = RunOptions()

    def interrupt(self) -> None:
        self.own_options.terminate = True

    def execute(self, engine: Engine) -> Any:
        if self.run_options is None:
            return engine.execute(self, self.own_options)
        try:
            engine.borrowers.add(self)
            return engine.execute(self, self.run_options)
        finally:
            engine.borrowers.discard(self)

    def invoke(self, stock: Any, options: Any) -> Any:
        return stock.run(self.output_names, self.input_feed, options)

    def unshare(self, outputs: Any, engine: Engine) -> Any:
        """Copy the outputs that are inputs. They point into arrays that they do not keep alive."""
        names = self.output_names or engine.output_names
        return [
            _copy(output) if name in engine.echoed else output
            for name, output in zip(names, outputs, strict=True)
        ]


def _copy(output: Any) -> Any:
    if isinstance(output, OrtValue):
        return OrtValue(owned(output._ortvalue))
    return output.copy() if isinstance(output, np.ndarray) and output.base is not None else output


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


class OrtValuesCall(StockCall):
    def invoke(self, stock: Any, options: Any) -> Any:
        # Only the wrappers keep their arrays alive, and another thread may refill the dictionary.
        return stock.run_with_ort_values(self.output_names, dict(self.input_feed), options)


class VectorCall(StockCall):
    retries = False

    def __init__(
        self,
        run_options: Any,
        feed_names: Sequence[str],
        feeds: Any,
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: Sequence[Any],
    ) -> None:
        super().__init__(fetch_names, {}, run_options)
        self._inputs = feed_names, feeds
        self._fetches, self._devices = fetches, fetch_devices

    def execute(self, engine: Engine) -> None:
        engine.loaded()
        theirs = self._fetches
        if engine.echoed and not len(theirs):  # a vector's items cannot be replaced afterwards
            self._fetches = type(theirs)()
        super().execute(engine)
        if self._fetches is not theirs:
            for name, value in zip(self.output_names or (), self._fetches, strict=True):
                theirs.push_back(owned(value) if name in engine.echoed else value)

    def invoke(self, stock: Any, options: Any) -> None:
        outputs = self.output_names, self._fetches, self._devices
        stock.run_with_ortvaluevector(options, *self._inputs, *outputs)

    def unshare(self, outputs: None, engine: Engine) -> None:
        pass


class CallbackCall(StockCall):
    """`run_async`, on a thread of ours.

    The stock one calls back on a thread of the session's own pool, where the last lease could not
    destroy the session; it also crashes at exit and hangs after fork. The callback runs under the
    lease, so that close and the exit wait for it.
    """

    def __init__(
        self,
        output_names: Names,
        input_feed: Feed,
        run_options: Any,
        callback: Callable[[Any, Any, str], object],
        user_data: Any,
    ) -> None:
        super().__init__(output_names, input_feed, run_options)
        self._callback = callback
        self._user_data = user_data
        self._began = False

    def start(self, handle: Handle[Any]) -> None:
        with handle.lease() as engine:
            lease = handle.lease(handoff=True)  # for the callback of a run that never begins
            try:
                future = submit(handle, self._run_and_call_back, cancel=self.cancel)
                future.add_done_callback(partial(self._left_queue, lease, engine.name))
            except BaseException:
                lease.release()
                raise

    def _run_and_call_back(self, engine: Engine) -> None:
        self._began = True
        try:
            outputs, message = self.perform(engine), ""
        except Exception as error:
            outputs, message = [], str(error) or repr(error)
        self._call_back(engine.name, outputs, message)

    def _left_queue(self, lease: Lease[Any], name: str, future: Future[None]) -> None:
        with lease:
            if not self._began:
                self._call_back(name, [], str(future.exception()))

    def _call_back(self, name: str, outputs: Any, message: str) -> None:
        try:  # outside the run's context, in which a stop would refuse the callback's own runs
            Context().run(self._callback, outputs, self._user_data, message)
        except Exception:
            _log.exception("the run_async callback of %r raised", name)
