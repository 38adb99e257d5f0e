"""Reading the outline of an .onnx file, without its weights.

A protobuf library would hold the whole model in memory to parse it. Every part of a message starts
with its length, so this steps over the parts that do not matter. Field numbers are onnx.proto's.
"""

import io
import itertools
import os
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple, TypeAlias

Source: TypeAlias = str | bytes  # a model's path, or the model itself
Route: TypeAlias = tuple[str, ...]  # the kinds of message from the model down to one of its parts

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
    "tensor": {},
}
# The lists that have a field for each item. A forest or a vocabulary has millions, and stepping
# through them would take many times as long as the load. A message with such a list holds no other
# value, so reading stops at the first item.
_LISTS: dict[str, dict[int, str]] = {
    "attribute": {7: "numbers", 8: "numbers", 9: "strings"},
    "tensor": {6: "strings"},
}
_SAMPLE = 256  # items of a list
_INPUT = 1  # a field of a node
_DATA_TYPE, _TENSOR_NAME, _EXTERNAL_DATA, _DATA_LOCATION = 2, 8, 13, 14  # fields of a tensor
_EXTERNAL = b"\x01"  # a data location
_HALF_FLOATS = b"\x0a", b"\x10"  # the data types float16 and bfloat16
_NAME, _STRING = 1, 4  # these two are fields of an attribute
_COMPILED = b"ep_cache_context"  # the attribute that holds a compiled graph, or names its file
_LONGEST_PATH = 4096
_VARINT, _SIZED = 0, 2  # wire types
_FIXED_WIDTHS = {1: 8, 5: 4}
_WIRE_TYPES = _VARINT, _SIZED, *_FIXED_WIDTHS
_LONGEST_VARINT = 10  # bytes
_SMALL = 1 << 16  # searching a message of this size is quicker than stepping through it


class Malformed(ValueError):
    """The data is not a protobuf message."""


class Truncated(Malformed):
    """A field runs past the end of its message."""


class Field(NamedTuple):
    number: int
    start: int  # of its content
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class Extent(NamedTuple):
    """Where one tensor is stored outside the model."""

    location: str  # a file, relative to the model's folder
    offset: int
    length: int | None
    in_main_graph: bool  # as an initializer, and not in an attribute, a subgraph or a function


class Tensor(NamedTuple):
    name: bytes
    size: int  # in bytes, in the model or outside it
    is_half_float: bool
    extent: Extent | None


class Outline(NamedTuple):
    extents: list[Extent]
    compiled: list[str]  # the files that a compiled (EPContext) model may name


def open_source(source: Source) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")


def fields(file: BinaryIO, start: int, end: int) -> Iterator[Field]:
    """List the fields of the message between two positions. The caller may move in the file."""
    while start < end:
        file.seek(start)
        head = file.read(2 * _LONGEST_VARINT)
        tag, after_tag = _varint(head, 0)
        number, wire_type = divmod(tag, 8)
        if not number or wire_type not in _WIRE_TYPES:
            raise Malformed
        if wire_type == _SIZED:
            length, after_length = _varint(head, after_tag)
            content = start + after_length
        else:
            length = _FIXED_WIDTHS.get(wire_type) or _varint(head, after_tag)[1] - after_tag
            content = start + after_tag
        start = content + length
        if start > end:
            raise Truncated
        yield Field(number, content, start)


def outline(source: Source) -> Outline:
    """Find what a model keeps in other files. An .ort file, or junk, has nothing there."""
    with open_source(source) as file:
        try:
            return _outline(file)
        except (ValueError, RecursionError):
            return Outline([], [])


def _outline(file: BinaryIO) -> Outline:
    found = Outline([], [])
    for route, part in parts(file, _may_name_a_file):
        if route[-1] == "tensor":
            if extent := read_tensor(file, route, part).extent:
                found.extents.append(extent)
        elif route[-1] == "attribute":
            found.compiled.extend(_compiled_file(file, part))
    return found


def parts(
    file: BinaryIO, is_wanted: Callable[[BinaryIO, Field], bool] = lambda file, message: True
) -> Iterator[tuple[Route, Field]]:
    """Walk a model's graphs, nodes, attributes and tensors, and the lists in the last two.

    A list's kind is "numbers" or "strings", and it reaches to the end of its message. A message
    that is not wanted is passed over with all that it holds.
    """

    def walk(route: Route, message: Field) -> Iterator[tuple[Route, Field]]:
        if not is_wanted(file, message):
            return
        yield route, message
        lists, messages = _LISTS.get(route[-1], {}), _ROUTES[route[-1]]
        start = message.start
        for field in fields(file, message.start, message.end):
            if field.number in lists:
                yield (*route, lists[field.number]), Field(field.number, start, message.end)
                return
            if field.number in messages:
                yield from walk((*route, messages[field.number]), field)
            start = field.end

    return walk(("model",), Field(0, 0, file.seek(0, os.SEEK_END)))


def encode(number: int, content: int | bytes) -> bytes:
    """One field. A message is its fields, joined."""
    if isinstance(content, int):
        return _to_varint(8 * number + _VARINT) + _to_varint(content)
    return _to_varint(8 * number + _SIZED) + _to_varint(len(content)) + content


def read_integers(file: BinaryIO, field: Field) -> list[int]:
    """The one integer in a field, or several that are packed."""
    data, position, integers = read(file, field), 0, []
    while position < len(data):
        integer, position = _varint(data, position)
        integers.append(integer)
    return integers


def count_items(file: BinaryIO, items: Field) -> int:
    """Estimate the length of a list from its first items."""
    first = itertools.islice(fields(file, items.start, items.end), _SAMPLE)
    sample = [field for field in first if field.number == items.number]
    if len(sample) < _SAMPLE:
        return len(sample)
    return len(sample) * items.size // (sample[-1].end - items.start)


def read_inputs(file: BinaryIO, node: Field) -> set[bytes]:
    inside = fields(file, node.start, node.end)
    return {read(file, field) for field in inside if field.number == _INPUT}


def read_tensor(file: BinaryIO, route: Route, tensor: Field) -> Tensor:
    values, entries = {}, {}
    for field in fields(file, tensor.start, tensor.end):
        if field.number in _LISTS["tensor"]:
            break
        if field.number in (_DATA_TYPE, _TENSOR_NAME, _DATA_LOCATION):
            values[field.number] = read(file, field)
        elif field.number == _EXTERNAL_DATA:
            pair = {part.number: read(file, part) for part in fields(file, field.start, field.end)}
            entries[pair.get(1)] = pair.get(2, b"")
    size, extent = tensor.size, None
    if values.get(_DATA_LOCATION) == _EXTERNAL and b"location" in entries:
        offset, size = int(entries.get(b"offset", 0)), int(entries.get(b"length", 0))
        in_main_graph = route == ("model", "graph", "tensor")
        extent = Extent(os.fsdecode(entries[b"location"]), offset, size or None, in_main_graph)
    is_half_float = values.get(_DATA_TYPE) in _HALF_FLOATS
    return Tensor(values.get(_TENSOR_NAME, b""), size, is_half_float, extent)


def _may_name_a_file(file: BinaryIO, message: Field) -> bool:
    if message.size > _SMALL:
        return True
    content = read(file, message)
    return b"location" in content or _COMPILED in content


def _compiled_file(file: BinaryIO, attribute: Field) -> Iterator[str]:
    if attribute.size <= _LONGEST_PATH:
        values = {part.number: read(file, part) for part in fields(file, *attribute[1:])}
        if values.get(_NAME) == _COMPILED:
            yield values.get(_STRING, b"").decode(errors="replace")


def read(file: BinaryIO, field: Field) -> bytes:
    file.seek(field.start)
    return file.read(field.size)


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The integer at a position, and the position after it."""
    if start < len(data) and data[start] < 0x80:  # as nearly all are
        return data[start], start + 1
    value = 0
    for index, byte in enumerate(data[start : start + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise Truncated if len(data) < start + _LONGEST_VARINT else Malformed


def _to_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(0x80 | value & 0x7F)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
