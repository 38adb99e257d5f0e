"""The stock session's other ways to run a model, as calls that can be stopped."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from typing import Any

from lifeguard import Handle, Lease, submit

from .._backend.call import Feed, Names
from .binding import GuardedBinding
from .engine import StockCall, StockEngine

_log = logging.getLogger("lifeguard")


class OrtValuesCall(StockCall):
    def invoke(self, stock: Any, options: Any) -> Any:
        return stock.run_with_ort_values(self.output_names, self.input_feed, options)


class VectorCall(StockCall):
    retries = False

    def __init__(self, run_options: Any, *arguments: Any) -> None:
        super().__init__(None, {}, run_options)
        self._arguments = arguments

    def invoke(self, stock: Any, options: Any) -> Any:
        return stock.run_with_ortvaluevector(options, *self._arguments)


class BindingCall(StockCall):
    retries = False

    def __init__(self, binding: Any, run_options: Any) -> None:
        super().__init__(None, {}, run_options)
        self._binding = binding

    def invoke(self, stock: Any, options: Any) -> Any:
        if not isinstance(self._binding, GuardedBinding):
            return stock.run_with_iobinding(self._binding, options)
        with self._binding._bound.lease() as bound:
            return stock.run_with_iobinding(bound.binding, options)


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

    def start(self, handle: Handle[StockEngine]) -> None:
        with handle.lease() as engine:
            lease = handle.lease(handoff=True)  # for the callback of a run that never begins
            try:
                future = submit(handle, self._run_and_call_back, cancel=self.cancel)
                future.add_done_callback(partial(self._left_queue, lease, engine.name))
            except BaseException:
                lease.release()
                raise

    def _run_and_call_back(self, engine: StockEngine) -> None:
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
