"""Estimating a session's memory from its files."""

import os
from collections import Counter, defaultdict
from typing import BinaryIO

from . import damage, protobuf

_SESSION = 1 << 20  # bytes that a session takes whatever its model
_GROWTH = 1.5  # kernels repack their weights, and the heap keeps part of what loading frees

# What the parts of a model take beyond that. These are rounded up from measurements on the CPU.
_NODE = 3 << 10  # bytes, for its kernel and its place in the graph and the plan
_TENSOR = 2 << 10  # bytes
_STRING = 32  # bytes, for each in a tensor
_KEY = 128  # bytes, for each string in an attribute, which its kernel may put in a hash table
_NUMBER_COPIES = 3.5  # of a list of numbers; a small integer is stored in 2 bytes, and loaded as 8
_STRING_COPIES = 1.5  # of a list of strings
_SUBGRAPH_COPIES = 1.5  # of a weight, for each graph around its own


def model_size(path: str | os.PathLike[str] | bytes) -> int:
    """Estimate the bytes of memory that a session will take, without loading the model.

    This is 1.5 times the model and its external data, plus 1 MiB, plus an allowance for what grows
    more: nodes, lists such as a forest or a vocabulary, and float16, shared or subgraphs' weights.
    It leaves out what runs need, which grows with the batch, and constants that the load computes.
    `path` may also be the model itself, as bytes. A model that is missing raises OSError, and a
    file that is damaged ValueError.
    """
    if not isinstance(path, str | os.PathLike | bytes):
        raise TypeError(f"model_size takes a path or a model's bytes, not {type(path).__name__}")
    source = path if isinstance(path, bytes) else os.fsdecode(path)
    stored = stored_size(source)
    if cause := damage.find(source) or damage.in_external_data(source, may_be_missing=True):
        raise ValueError(cause)
    with protobuf.open_source(source) as file:
        try:
            allowance = _allowance(file)
        except (ValueError, RecursionError):  # an .ort file, or junk
            allowance = 0
    return int(stored * _GROWTH + allowance) + _SESSION


def _allowance(file: BinaryIO) -> float:
    total = 0.0
    users: Counter[bytes] = Counter()  # the number of nodes that take each value
    weights = []
    for route, part in protobuf.parts(file):
        kind = route[-1]
        if kind == "node":
            total += _NODE
            users.update(protobuf.read_inputs(file, part))
        elif kind == "tensor":
            total += _TENSOR
            weights.append((protobuf.read_tensor(file, route, part), route.count("graph")))
        elif kind == "numbers":
            total += _NUMBER_COPIES * part.size
        elif kind == "strings":
            each = _KEY if "attribute" in route else _STRING
            total += _STRING_COPIES * part.size + each * protobuf.count_items(file, part)
    for tensor, graphs in weights:
        copies = _SUBGRAPH_COPIES * max(graphs - 1, 0)
        if tensor.is_half_float:  # the CPU widens it to float32
            copies += 1
        if tensor.name and users[tensor.name] > 1:  # one may repack it while another needs it as is
            copies += 1
        total += copies * tensor.size
    return total


def stored_size(source: protobuf.Source) -> int:
    """The bytes of a model and its external data."""
    if isinstance(source, str) and os.path.exists(source) and not os.path.isfile(source):
        raise OSError(f"{source!r} is not a file")  # and opening a pipe would block
    with protobuf.open_source(source) as file:
        stored = file.seek(0, os.SEEK_END)
    folder = "" if isinstance(source, bytes) else os.path.dirname(source)
    # Several models may keep their tensors in one file, so only this one's are counted.
    lengths: dict[str, list[int]] = defaultdict(list)
    for extent in set(protobuf.outline(source).extents):
        lengths[extent.location].append(extent.length or 0)
    for location, parts in lengths.items():
        path = os.path.join(folder, location)
        if all(parts) and not os.path.exists(path):  # a session's options may supply the data
            stored += sum(parts)
        else:
            whole = os.path.getsize(path)
            stored += min(whole, sum(length or whole for length in parts))
    return stored
