"""Naming what is wrong with a model's files, where ONNX Runtime says only that parsing failed."""

import contextlib
import os
import re
from typing import BinaryIO

from . import protobuf
from .protobuf import Source

_LFS_POINTER = re.compile(rb"(\xef\xbb\xbf)?version https://git-lfs")
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", re.IGNORECASE)
_ONNX_START = b"\x08"  # ir_version, which every exporter writes first
_ORT_MAGIC = b"ORTM"  # from the fifth byte
_CUT_SHORT = "is cut short, at {} bytes; download or copy it again"


def explain(error: BaseException, source: Source, *, data_is_beside: bool = True) -> None:
    """Put the likely cause of a failed load at the start of its message. The class is kept.

    `data_is_beside` is false if the options supply the external data, or say where it is.
    """
    if isinstance(error, Exception):
        cause = find(source, str(error))
        if cause is None and data_is_beside:
            cause = in_external_data(source, may_be_missing=False)
        if cause is not None:
            error.args = (f"{cause}. {error}",)


def find(source: Source, failure: str = "") -> str | None:
    """Say what is wrong with a model, if it is a known mishap. `failure` is what the load said."""
    subject = "the model" if isinstance(source, bytes) else repr(source)
    with contextlib.suppress(OSError, ValueError):  # the load's own message covers these
        if isinstance(source, str) and os.path.isdir(source):
            return f"{subject} is a folder; give the path of the .onnx file"
        if isinstance(source, str) and not os.path.isfile(source):  # opening a pipe would block
            return None
        with protobuf.open_source(source) as file:
            if problem := _stand_in(file) or _incomplete(file, failure):
                return f"{subject} {problem}"
    return None


def _stand_in(file: BinaryIO) -> str | None:
    """Recognise what a failed download leaves in a file's place."""
    start = file.read(256)
    if not start:
        return "is empty (0 bytes); download or export it again"
    if _LFS_POINTER.match(start):
        return "is a Git LFS pointer, not the data; fetch that with `git lfs pull`"
    if _WEB_PAGE.match(start):
        return "is a web page; download the raw file instead"
    return None


def _incomplete(file: BinaryIO, failure: str) -> str | None:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(8)
    if start[4:] == _ORT_MAGIC:
        damaged = "verification failed" in failure or "Invalid ORT format" in failure
        return f"is cut short or damaged, at {size} bytes" if damaged else None
    if not start.startswith(_ONNX_START):
        return None
    try:
        numbers = {field.number for field in protobuf.fields(file, 0, size)}
    except protobuf.Truncated:
        return _CUT_SHORT.format(size)
    # A cut between two fields leaves a valid message that lacks the later ones.
    return None if numbers >= {protobuf.GRAPH, protobuf.OPSET_IMPORT} else _CUT_SHORT.format(size)


def in_external_data(model: Source, *, may_be_missing: bool) -> str | None:
    if isinstance(model, bytes) or not os.path.isfile(model):
        return None
    with contextlib.suppress(OSError, ValueError):
        needed: dict[str, int] = {}
        for location, offset, length, _ in protobuf.outline(model).extents:
            needed[location] = max(needed.get(location, 0), offset + (length or 0))
        for location, end in needed.items():
            path = os.path.join(os.path.dirname(model), location)
            if os.path.isfile(path):
                problem = _short_of(path, end)
            else:
                problem = None if may_be_missing else "is missing"
            if problem is not None:
                return f"{path!r}, the external data of {os.path.basename(model)!r}, {problem}"
    return None


def _short_of(path: str, end: int) -> str | None:
    size = os.path.getsize(path)
    if size == end:  # as the file of an empty tensor is
        return None
    with open(path, "rb") as file:
        return _stand_in(file) or (_CUT_SHORT.format(size) if size < end else None)
