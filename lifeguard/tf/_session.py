"""A TF_Session, held by a handle that needs its graph.

Every call has a status of its own, and so has the destructor: one that is shared loses errors
between threads, and may be gone by the time that a finalizer uses it.
"""

import functools
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import lifeguard
from lifeguard._loading.errors import empty_frames, stop_error

from . import _damage, _graph, _loader
from ._api import CANCELLED, DEADLINE_EXCEEDED, Api, TensorFlowError, load

_NEVER = 1e9  # seconds; a later deadline overflows TensorFlow's clock arithmetic


class Session(lifeguard.Closeable):
    """A TensorFlow session. Make one with `from_saved_model` or `from_graph_def`."""

    __module__ = "lifeguard.tf"

    _api: Api
    _graph_pointer: int  # valid under a lease on _handle
    _handle: lifeguard.Handle[int]
    _inputs: dict[str, str] | None  # a signature's keys, and the tensors that they stand for
    _outputs: dict[str, str] | None
    _endpoints: dict[tuple[str, str], _graph.Endpoint]

    def __init__(self) -> None:
        raise TypeError("use Session.from_saved_model() or Session.from_graph_def()")

    @classmethod
    def from_saved_model(
        cls,
        path: str | os.PathLike[str],
        *,
        tags: Iterable[str] = ("serve",),
        signature: str = "serving_default",
        owner: Any = None,
    ) -> Self:
        """Load a SavedModel folder. Runs use the input and output names of `signature`."""
        folder = _c_string(os.fsencode(path))
        encoded = [_c_string(tag.encode()) for tag in _strings(tags, "tags")]
        name = f"tf.Session({os.path.basename(os.path.abspath(os.fsdecode(path)))})"
        read = functools.partial(_loader.saved_model, folder, encoded, signature)
        return cls._open(name, read, owner)

    @classmethod
    def from_graph_def(cls, data: bytes, *, owner: Any = None) -> Self:
        """Load a serialised GraphDef. Runs use tensor names, such as "x:0" or just "x"."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"data must be a serialised GraphDef, not {type(data).__name__}")
        read = functools.partial(_loader.graph_def, bytes(data))
        try:
            return cls._open("tf.Session(GraphDef)", read, owner)
        except BaseException as error:
            empty_frames(error)
            del data, read  # the error keeps this frame
            raise

    @classmethod
    def _open(cls, name: str, read: _loader.Read, owner: Any) -> Self:
        self = object.__new__(cls)
        self._api = api = load()
        with _loader.loading(api, name, read, owner) as (graph_handle, graph):
            self._graph_pointer, self._endpoints = graph.pointer, {}
            self._inputs, self._outputs = graph.inputs, graph.outputs
            self._handle = lifeguard.Handle(
                graph.claim_session(),
                api.TF_DeleteSession,
                name=name,
                owner=owner,
                needs=[graph_handle],
                cancel=functools.partial(_cancel_all, api),
                status=api.status,
                destroy_on="off-loop",
            )
        return self

    @property
    def handle(self) -> lifeguard.Handle[int]:
        """The handle whose value is the address of the TF_Session."""
        return self._handle

    @property
    def input_names(self) -> list[str]:
        """The signature's inputs, sorted. A GraphDef declares none."""
        return list(self._inputs or ())

    @property
    def output_names(self) -> list[str]:
        """The signature's outputs, sorted. A GraphDef declares none."""
        return list(self._outputs or ())

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        *,
        timeout: float | None = None,
        interruptible: bool = False,
    ) -> list[Any]:
        """Return a numpy array for each output; None asks for all those of the signature.

        A run that close stops raises CallCancelledError, or DeadlineError after `timeout` seconds
        or at the request's deadline. With `interruptible`, a run from the main thread moves to
        another, so that Ctrl-C lets the caller go. The run goes on until its timeout or the close.
        """
        if interruptible:
            run = functools.partial(self.run, output_names, input_feed, timeout=timeout)
            return lifeguard.call(self._handle, lambda _: run(), interruptible=True)
        if output_names is None and self._outputs is None:
            raise ValueError("a GraphDef declares no outputs, so name those to compute")
        names = self.output_names if output_names is None else _strings(output_names, "outputs")
        if not isinstance(input_feed, Mapping):
            raise TypeError(f"input_feed must be a mapping, not {type(input_feed).__name__}")
        with lifeguard.deadline(timeout) as request, self._handle.lease() as session:
            fetches = [self._endpoint("output", self._outputs, name) for name in names]
            inputs = [self._endpoint("input", self._inputs, name) for name in input_feed]
            feed = [(each, each.accept(input_feed[each.name])) for each in inputs]
            left = request.remaining
            if request.cancelled:
                raise stop_error(f"the run of {self._handle.name!r}")
            timeout_in_ms = 0 if left is None or left >= _NEVER else math.ceil(left * 1000) or 1
            try:
                return _graph.run(self._api, session, fetches, feed, timeout_in_ms)
            except TensorFlowError as error:
                if error.code == DEADLINE_EXCEEDED and timeout_in_ms:
                    raise self._late() from error
                if error.code == CANCELLED and self.closed:
                    raise self._cancelled() from error
                if self._outputs is not None:
                    error._cause = _damage.in_run(error)
                raise

    def _cancelled(self) -> lifeguard.CallCancelledError:
        return lifeguard.CallCancelledError(f"the run of {self._handle.name!r} was cancelled")

    def _late(self) -> lifeguard.DeadlineError:
        return lifeguard.DeadlineError(f"the run of {self._handle.name!r} passed its deadline")

    def _endpoint(self, side: str, keys: dict[str, str] | None, name: str) -> _graph.Endpoint:
        if known := self._endpoints.get((side, name)):
            return known
        if not isinstance(name, str):
            raise TypeError(f"an {side} is named by a str, not by {name!r}")
        if keys is not None and name not in keys:
            raise ValueError(f"the signature has no {side} {name!r}; it has {list(keys)}")
        if keys is not None and not keys[name]:
            raise TypeError(f"{side} {name!r} is a sparse or ragged tensor, which numpy lacks")
        found = _graph.find(
            self._api, self._graph_pointer, name if keys is None else keys[name], name
        )
        self._endpoints[side, name] = found
        return found


def _cancel_all(api: Api, session: int) -> None:
    """Stop every run for good, without waiting. TensorFlow cannot stop just one."""
    with api.status.checked() as status:
        api.TF_CloseSession(session, status)


def _strings(values: Iterable[str], what: str) -> list[str]:
    items = list(values)
    if isinstance(values, str) or not all(isinstance(item, str) for item in items):
        raise TypeError(f"{what} must be a list of str, not {values!r}")
    return items


def _c_string(value: bytes) -> bytes:
    if b"\0" in value:
        raise ValueError(f"{value!r} contains a null character")
    return value
