"""Estimating a session's memory from its files."""

import os
from collections import Counter
from typing import BinaryIO

import onnxruntime

from .._model import damage, protobuf
from .._model.size import stored_size
from . import flatbuffer, folding

_SESSION = 1 << 20  # bytes that a session takes whatever its model

# Kernels repack their weights, and the heap keeps part of what loading frees. Before onnxruntime
# 1.23, a session also keeps the memory of the originals.
_KEEPS_ORIGINALS = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 23)
_GROWTH = 2.1 if _KEEPS_ORIGINALS else 1.5

# What the parts of a model take beyond that. These are rounded up from measurements on the CPU.
_NODE = 3 << 10  # bytes, for its kernel and its place in the graph and the plan
_TENSOR = 2 << 10  # bytes
_STRING = 32  # bytes, for each in a tensor
_KEY = 128  # bytes, for each string in an attribute, which its kernel may put in a hash table
_NUMBER_COPIES = 3.5  # of a list of numbers; a small integer is stored in 2 bytes, and loaded as 8
_STRING_COPIES = 1.5  # of a list of strings
_HALF_FLOAT_COPIES = 3.5 if _KEEPS_ORIGINALS else 1  # the CPU widens such a weight to float32
_SUBGRAPH_COPIES = 1.5  # of a weight, for each graph around its own


def model_size(path: str | os.PathLike[str] | bytes) -> int:
    """Estimate the bytes of memory that a session will take, without loading its weights.

    This is 1.5 times (2.1 before onnxruntime 1.23) the model, its external data and the constants
    that a load computes, plus 1 MiB, plus an allowance for what grows more: nodes, lists such as a
    forest or a vocabulary, and float16, shared or subgraphs' weights. It leaves out what runs need,
    which grows with the batch. `path` may also be the model itself, as bytes. A model that is
    missing raises OSError, and a file that is damaged ValueError.
    """
    if not isinstance(path, str | os.PathLike | bytes):
        raise TypeError(f"model_size takes a path or a model's bytes, not {type(path).__name__}")
    source = path if isinstance(path, bytes) else os.fsdecode(path)
    stored = stored_size(source)
    if cause := damage.find(source) or damage.in_external_data(source, may_be_missing=True):
        raise ValueError(cause)
    with protobuf.open_source(source) as file:
        try:
            if flatbuffer.is_ort_format(file):  # its load computes no constants
                allowance = _ort_allowance(file)
            else:
                allowance = _onnx_allowance(file) + _GROWTH * folding.added_bytes(file)
        except (ValueError, RecursionError):  # junk, which the load will report
            allowance = 0
    return int(stored * _GROWTH + allowance) + _SESSION


def _onnx_allowance(file: BinaryIO) -> float:
    total = 0.0
    users: Counter[bytes] = Counter()
    weights = []
    for route, part in protobuf.parts(file):
        kind = route[-1]
        if kind == "node":
            total += _NODE
            users.update(protobuf.read_inputs(file, part))
        elif kind == "tensor":
            weights.append((protobuf.read_tensor(file, route, part), route.count("graph")))
        elif kind == "numbers":
            total += _NUMBER_COPIES * part.size
        elif kind == "strings":
            each = _KEY if "attribute" in route else _STRING
            total += _STRING_COPIES * part.size + each * protobuf.count_items(file, part)
    return total + sum(_weight_allowance(tensor, graphs, users) for tensor, graphs in weights)


def _ort_allowance(file: BinaryIO) -> float:
    """This format stores numbers at their full width, so their lists need none."""
    total = 0.0
    users: Counter[bytes] = Counter()
    weights = []
    for graph, graphs in flatbuffer.graphs(file):
        weights += [(tensor, graphs) for tensor in flatbuffer.weights(graph)]
        for inputs, strings in flatbuffer.nodes(graph):
            total += _NODE + _KEY * strings
            users.update(inputs)
    return total + sum(_weight_allowance(tensor, graphs, users) for tensor, graphs in weights)


def _weight_allowance(tensor: protobuf.Tensor, graphs: int, users: Counter[bytes]) -> float:
    """`graphs` is the number that it is inside, and `users` counts the nodes that take a value."""
    copies = _SUBGRAPH_COPIES * max(graphs - 1, 0)
    if tensor.is_half_float:
        copies += _HALF_FLOAT_COPIES
    if tensor.name and users[tensor.name] > 1:  # one may repack it while another needs it as is
        copies += 1
    return _TENSOR + copies * tensor.size
