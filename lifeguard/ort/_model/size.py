"""The bytes that a model takes on disk."""

import os
from collections import defaultdict

from . import protobuf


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
