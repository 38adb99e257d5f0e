"""The stock session's ways to run a model, as calls that can be stopped."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from typing import Any, Protocol

from numpy import ndarray
from onnxruntime.capi._pybind_state import EPFail

from lifeguard import Handle, Lease, submit
from lifeguard._loading.errors import empty_frames

from .._backend.call import Call, Feed, Names
from .._backend.values import copied, copied_feed, owned
from .run_options import OwnOptions, copy_of

_log = logging.getLogger("lifeguard")

_spare_options: list[OwnOptions] = []  # making one costs a tenth of a small model's run


class Engine(Protocol):
    """What a call needs of the engine that it runs on, which is a `StockEngine`."""

    name: str
    stock: Any
    metadata: dict[str, Any] | None
    borrowers: set[StockCall]

    def loaded(self) -> Any: ...

    def apply(self, function: Callable[[Any], Any], /) -> Any: ...

    def fall_back(self, failed: dict[str, Any] | None, error: BaseException) -> bool: ...


class StockCall(Call):
    """A call of the stock `run`, under RunOptions of its own if the caller's can be copied."""

    __slots__ = ("_is_plain", "run_options")
    retries = True  # whether stock falls back to other providers for this kind of run

    def __init__(self, output_names: Names, input_feed: Feed, run_options: Any) -> None:
        self.output_names, self.input_feed = output_names, input_feed
        self.stopped, self.can_stop, self._is_plain = False, True, run_options is None
        if run_options is None:
            try:
                self.run_options = _spare_options.pop()
            except IndexError:
                self.run_options = OwnOptions()
        else:
            copy = copy_of(run_options)
            self.run_options, self.can_stop = copy or run_options, copy is not None

    def finish(self) -> None:
        if self._is_plain and not self.stopped:
            _spare_options.append(self.run_options)

    def interrupt(self) -> None:
        if self.can_stop:
            self.run_options.terminate = True

    def execute(self, engine: Engine) -> Any:
        """Invoke, with the stock package's one retry after a provider has failed."""
        if engine.stock is None:
            engine.loaded()
        metadata = engine.metadata
        try:
            if not self.can_stop:
                engine.borrowers.add(self)
            try:
                return self.invoke(engine.stock or engine.loaded())
            except BaseException as error:
                empty_frames(error)
                may_retry = isinstance(error, EPFail) and self.retries
                if not (may_retry and engine.fall_back(metadata, error)):
                    raise
            return engine.apply(self.invoke)
        finally:
            engine.borrowers.discard(self)

    def invoke(self, stock: Any) -> Any:
        names, feed = self.output_names, self.input_feed
        # The stock method only checks the feed, which takes a third of a small model's run.
        is_usual = feed.keys() == stock._usual_feed
        for value in feed.values():
            is_usual = is_usual and type(value) is ndarray
        if is_usual:
            outputs = stock._sess.run(names or stock._all_outputs, feed, self.run_options)
        else:
            outputs = stock.run(names, feed, self.run_options)
        for index, output in enumerate(outputs):
            if type(output) is ndarray:
                outputs[index] = output.copy()
            elif type(output) is list and output and type(output[0]) is ndarray:
                outputs[index] = copied(output)
        return outputs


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
        super().__init__(copied(output_names), copied_feed(input_feed), run_options)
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
