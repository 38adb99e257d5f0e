"""Estimating a session's memory from its files."""

import os
from collections import defaultdict

from . import damage, protobuf

_SESSION = 1 << 20  # bytes that a session takes whatever its model
_GROWTH = 1.5  # kernels repack their weights, and the heap keeps part of what loading frees


def model_size(path: str | os.PathLike[str] | bytes) -> int:
    """Estimate the bytes of memory that a session will take, without loading the model.

    This is 1.5 times the model and its external data, plus 1 MiB. It leaves out what runs need,
    which grows with the batch, and constants that the load computes. `path` may also be the model
    itself, as bytes. A model that is missing raises OSError, and a file that is damaged ValueError.
    """
    if not isinstance(path, str | os.PathLike | bytes):
        raise TypeError(f"model_size takes a path or a model's bytes, not {type(path).__name__}")
    source = path if isinstance(path, bytes) else os.fsdecode(path)
    stored = stored_size(source)
    if cause := damage.find(source) or damage.in_external_data(source, may_be_missing=True):
        raise ValueError(cause)
    return int(stored * _GROWTH) + _SESSION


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
