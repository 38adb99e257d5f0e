"""Finding a graph's tensors by name, and running them. The caller keeps the pointers alive."""

import ctypes
import re
from collections.abc import Sequence
from ctypes import c_int64, c_void_p, sizeof
from typing import Any, NamedTuple

import numpy as np

from . import _protos
from ._api import Api, Output, held, lend
from ._tensors import DTYPES, Array, copy_in, copy_out

_NAME = re.compile(r"([^:\0]+)(?::([0-9]+))?")
_REFERENCE = 100  # added to the type of a mutable tensor


class Endpoint(NamedTuple):
    """A tensor of the graph or, with no dtype, an operation that is run only for its effect."""

    name: str
    output: Output
    dtype: np.dtype[Any] | None = None
    shape: tuple[int | None, ...] | None = None

    def accept(self, value: object) -> Array:
        """Make an array to feed here. The C API checks types but not shapes."""
        if self.dtype is None:
            raise ValueError(f"{self.name!r} is an operation with no result, so it cannot be fed")
        typed = isinstance(value, np.ndarray | np.generic)
        array = np.asarray(value, None if typed else self.dtype)
        if self.shape is not None and (
            len(self.shape) != array.ndim
            or any(
                want not in (None, got) for want, got in zip(self.shape, array.shape, strict=True)
            )
        ):
            raise ValueError(f"input {self.name!r} has shape {array.shape}; expected {self.shape}")
        return array


def find(api: Api, graph: int, tensor: str, name: str) -> Endpoint:
    """Look up "operation" or "operation:index", which the user knows as `name`."""
    match = _NAME.fullmatch(tensor)
    operation = match and api.TF_GraphOperationByName(graph, match[1].encode())
    if not match or not operation:
        raise ValueError(f"the graph has no tensor or operation {tensor!r}")
    count, index = api.TF_OperationNumOutputs(operation), int(match[2] or 0)
    if not count and match[2] is None:
        return Endpoint(name, Output(operation))
    if index >= count:
        raise ValueError(f"the graph has no tensor {tensor!r}; that operation has {count} results")
    output = Output(operation, index)
    number = api.TF_OperationOutputType(output) % _REFERENCE
    if number not in DTYPES:
        raise TypeError(f"{name!r} has a type that numpy lacks (TF_DataType {number})")
    return Endpoint(name, output, DTYPES[number], _shape(api, graph, output))


def _shape(api: Api, graph: int, output: Output) -> tuple[int | None, ...] | None:
    with api.status.checked() as status:
        rank = api.TF_GraphGetTensorNumDims(graph, output, status)
    if rank < 0:
        return None
    sizes = (c_int64 * rank)()
    with api.status.checked() as status:
        api.TF_GraphGetTensorShape(graph, output, sizes, rank, status)
    return tuple(size if size >= 0 else None for size in sizes)


def run(
    api: Api,
    session: int,
    fetches: Sequence[Endpoint],
    feed: Sequence[tuple[Endpoint, Array]],
    timeout_in_ms: int = 0,
) -> list[Any]:
    """Call TF_SessionRun once. An operation with no result gives None."""
    inputs = [endpoint.output for endpoint, _ in feed]
    outputs = [each.output for each in fetches if each.dtype is not None]
    targets = [each.output.operation for each in fetches if each.dtype is None]
    options = ctypes.byref(lend(_protos.run_options(timeout_in_ms))) if timeout_in_ms else None
    # The inputs, then the outputs.
    tensors = (c_void_p * (len(inputs) + len(outputs)))()
    places = [c_void_p.from_buffer(tensors, i * sizeof(c_void_p)) for i in range(len(tensors))]
    results = (c_void_p * len(outputs)).from_buffer(tensors, len(inputs) * sizeof(c_void_p))
    with held(places, lambda places: _delete(api, places), "TF_Tensors"):
        for (endpoint, array), place in zip(feed, places, strict=False):
            copy_in(api, endpoint.name, array, place)
        with api.status.checked() as status:
            api.TF_SessionRun(
                session,
                options,
                *((Output * len(inputs))(*inputs), tensors, len(inputs)),
                *((Output * len(outputs))(*outputs), results, len(outputs)),
                *((c_void_p * len(targets))(*targets), len(targets)),
                None,
                status,
            )
        arrays = (copy_out(api, tensor) for tensor in places[len(inputs) :])
        return [None if each.dtype is None else next(arrays) for each in fetches]


def _delete(api: Api, tensors: list[c_void_p]) -> None:
    for tensor in tensors:
        api.TF_DeleteTensor(tensor)
