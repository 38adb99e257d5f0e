"""The stock session's ways to run a model, as calls that can be stopped."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from typing import Any, Protocol

from lifeguard import Handle, Lease, submit

from .._backend.call import Call, Feed, Names
from .._backend.values import copied, owned
from .run_options import OwnOptions, copy_of

_log = logging.getLogger("lifeguard")


class Engine(Protocol):
    """What a call needs of the engine that it runs on, which is a `StockEngine`."""

    name: str
    borrowers: set[StockCall]

    def execute(self, call: StockCall) -> Any: ...


class StockCall(Call):
    """A call of the stock `run`, under RunOptions of its own if the caller's can be copied."""

    retries = True  # whether stock falls back to other providers for this kind of run

    def __init__(self, output_names: Names, input_feed: Feed, run_options: Any) -> None:
        self.output_names, self.input_feed = output_names, input_feed
        self.run_options = OwnOptions() if run_options is None else copy_of(run_options)
        if self.run_options is None:
            self.run_options, self.can_stop = run_options, False

    def interrupt(self) -> None:
        if self.can_stop:
            self.run_options.terminate = True

    def execute(self, engine: Engine) -> Any:
        if self.can_stop:
            return engine.execute(self)
        try:
            engine.borrowers.add(self)
            return engine.execute(self)
        finally:
            engine.borrowers.discard(self)

    def invoke(self, stock: Any) -> Any:
        outputs = stock.run(self.output_names, self.input_feed, self.run_options)
        return list(map(copied, outputs))


class OrtValuesCall(StockCall):
    def invoke(self, stock: Any) -> Any:
        # Only the wrappers keep their arrays alive, and another thread may refill the dictionary.
        feed = dict(self.input_feed)
        return copied(stock.run_with_ort_values(self.output_names, feed, self.run_options))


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

    def invoke(self, stock: Any) -> None:
        # Values that the caller has put there are filled in place. Items cannot be replaced.
        theirs = self._fetches
        fetches = theirs if len(theirs) else type(theirs)()
        outputs = self.output_names, fetches, self._devices
        stock.run_with_ortvaluevector(self.run_options, *self._inputs, *outputs)
        if fetches is not theirs:
            for index in range(len(fetches)):
                theirs.push_back(owned(fetches[index]))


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
        super().__init__(copied(output_names), copied(input_feed), run_options)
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
