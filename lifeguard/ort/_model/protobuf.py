"""Reading the outline of an .onnx file, without its weights.

A protobuf library would hold the whole model in memory to parse it. Every part of a message starts
with its length, so this steps over the parts that do not matter. Field numbers are onnx.proto's.
"""

import io
import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, TypeAlias

Source: TypeAlias = str | bytes  # a model's path, or the model itself

GRAPH = 7  # these two are fields of the model
OPSET_IMPORT = 8

# For each kind of message, the fields that can lead to a tensor, and the kinds that those hold.
_ROUTES: dict[str, dict[int, str]] = {
    "model": {GRAPH: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_EXTERNAL_DATA = 13  # these two are fields of a tensor
_DATA_LOCATION = 14
_NAME, _STRING = 1, 4  # these two are fields of an attribute
_COMPILED = b"ep_cache_context"  # the attribute that holds a compiled graph, or names its file
_LONGEST_PATH = 4096
_VARINT, _SIZED = 0, 2  # wire types
_FIXED_WIDTHS = {1: 8, 5: 4}
_SMALL = 1 << 16  # searching a message of this size is quicker than stepping through it


class Malformed(ValueError):
    """The data is not a protobuf message."""


class Truncated(Malformed):
    """A field runs past the end of its message."""


class Field(NamedTuple):
    number: int
    start: int  # of its content
    end: int


class Extent(NamedTuple):
    """Where one tensor is stored outside the model."""

    location: str  # a file, relative to the model's folder
    offset: int
    length: int | None
    in_main_graph: bool  # as an initializer, and not in an attribute, a subgraph or a function


class Outline(NamedTuple):
    extents: list[Extent]
    compiled: list[str]  # the files that a compiled (EPContext) model may name


def open_source(source: Source) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")


def fields(file: BinaryIO, start: int, end: int) -> Iterator[Field]:
    """List the fields of the message between two positions. The caller may move in the file."""
    while start < end:
        file.seek(start)
        number, wire_type = divmod(_varint(file), 8)
        if not number or wire_type not in (_VARINT, _SIZED, *_FIXED_WIDTHS):
            raise Malformed
        if wire_type == _VARINT:
            content = file.tell()
            _varint(file)
            start = file.tell()
        else:
            length = _FIXED_WIDTHS.get(wire_type) or _varint(file)
            content = file.tell()
            start = content + length
        if start > end:
            raise Truncated
        yield Field(number, content, start)


def outline(source: Source) -> Outline:
    """Find what a model keeps in other files. An .ort file, or junk, has nothing there."""
    found = Outline([], [])
    with open_source(source) as file:
        try:
            _search(file, ("model",), Field(0, 0, file.seek(0, os.SEEK_END)), found)
        except (ValueError, RecursionError):
            return Outline([], [])
    return found


def _search(file: BinaryIO, route: tuple[str, ...], message: Field, found: Outline) -> None:
    if message.end - message.start <= _SMALL:
        content = _read(file, message)
        if b"location" not in content and _COMPILED not in content:
            return
    if route[-1] == "tensor":
        found.extents.extend(_extent(file, message, route == ("model", "graph", "tensor")))
        return
    if route[-1] == "attribute":
        found.compiled.extend(_compiled_file(file, message))
    for field in fields(file, message.start, message.end):
        if inner := _ROUTES[route[-1]].get(field.number):
            _search(file, (*route, inner), field, found)


def _extent(file: BinaryIO, tensor: Field, in_main_graph: bool) -> Iterator[Extent]:
    entries, external = {}, False
    for field in fields(file, tensor.start, tensor.end):
        if field.number == _DATA_LOCATION:
            external = _read(file, field) == b"\x01"
        elif field.number == _EXTERNAL_DATA:
            pair = {part.number: _read(file, part) for part in fields(file, field.start, field.end)}
            entries[pair.get(1)] = pair.get(2, b"")
    if external and b"location" in entries:
        offset, length = int(entries.get(b"offset", 0)), int(entries.get(b"length", 0)) or None
        yield Extent(os.fsdecode(entries[b"location"]), offset, length, in_main_graph)


def _compiled_file(file: BinaryIO, attribute: Field) -> Iterator[str]:
    if attribute.end - attribute.start <= _LONGEST_PATH:
        parts = {part.number: _read(file, part) for part in fields(file, *attribute[1:])}
        if parts.get(_NAME) == _COMPILED:
            yield parts.get(_STRING, b"").decode(errors="replace")


def _read(file: BinaryIO, field: Field) -> bytes:
    file.seek(field.start)
    return file.read(field.end - field.start)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            raise Truncated
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise Malformed
