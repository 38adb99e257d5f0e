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
    itself, as bytes. A file that is missing raises OSError, and one that is damaged ValueError.
    """
    if not isinstance(path, str | os.PathLike | bytes):
        raise TypeError(f"model_size takes a path or a model's bytes, not {type(path).__name__}")
    source = path if isinstance(path, bytes) else os.fsdecode(path)
    stored = stored_size(source)
    if cause := damage.find(source):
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
    lengths = defaultdict(list)
    for extent in set(protobuf.external_data(source)):
        lengths[extent.location].append(extent.length)
    for location, parts in lengths.items():
        whole = os.path.getsize(os.path.join(folder, location))
        stored += min(whole, sum(length or whole for length in parts))
    return stored
