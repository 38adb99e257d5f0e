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


def explain(error: BaseException, source: Source) -> None:
    """Put the likely cause of a failed load at the start of its message. The class is kept."""
    if isinstance(error, Exception) and (cause := find(source, str(error))):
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
        if isinstance(source, str):
            return _in_external_data(source)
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


def _in_external_data(model: str) -> str | None:
    needed: dict[str, int] = {}
    for location, offset, length in protobuf.external_data(model):
        needed[location] = max(needed.get(location, 0), offset + (length or 0))
    for location, end in needed.items():
        path = os.path.join(os.path.dirname(model), location)
        subject = f"{path!r}, the external data of {os.path.basename(model)!r},"
        if not os.path.isfile(path):
            return f"{subject} is missing"
        with open(path, "rb") as file:
            if problem := _stand_in(file):
                return f"{subject} {problem}"
            if (size := file.seek(0, os.SEEK_END)) < end:
                return f"{subject} {_CUT_SHORT.format(size)}"
    return None
