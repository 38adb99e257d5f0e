"""Reading the outline of an .ort file, which is a FlatBuffer. Field numbers are ort.fbs's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

from .._model.protobuf import Tensor

_MODEL = 1  # a field of the root
_GRAPH = 7  # of the model, and of an attribute
_INITIALIZERS, _NODES = 0, 2  # of a graph
_INPUTS, _ATTRIBUTES = 8, 10  # of a node
_STRINGS = 10  # of an attribute
_NAME, _RAW_DATA = 0, 4  # of a tensor


class Item:
    """A table, or a vector: of bytes, or of offsets to other items."""

    def __init__(self, file: BinaryIO, offset_at: int) -> None:
        self._file = file
        self._start = offset_at + self._integer(offset_at, 4)

    def field(self, number: int) -> Item | None:
        """A table starts with the distance back to a list of its fields' places."""
        places = self._start - self._integer(self._start, 4, signed=True)
        entry = 4 + 2 * number
        if entry >= self._integer(places, 2):
            return None
        place = self._integer(places + entry, 2)
        return Item(self._file, self._start + place) if place else None

    def count(self, number: int) -> int:
        vector = self.field(number)
        return 0 if vector is None else vector._length()

    def items(self, number: int) -> Iterator[Item]:
        if vector := self.field(number):
            for index in range(vector._length()):
                yield Item(self._file, vector._start + 4 + 4 * index)

    def text(self) -> bytes:
        return self._read(self._start + 4, self._length())

    def _length(self) -> int:
        length = self._integer(self._start, 4)
        self._read(self._start + 3 + length, 1)  # a damaged length leads past the end
        return length

    def _integer(self, at: int, width: int, signed: bool = False) -> int:
        return int.from_bytes(self._read(at, width), "little", signed=signed)

    def _read(self, at: int, size: int) -> bytes:
        self._file.seek(max(at, 0))
        data = self._file.read(size)
        if at < 0 or len(data) < size:
            raise ValueError("an offset leads outside the file")
        return data


def is_ort_format(file: BinaryIO) -> bool:
    file.seek(4)
    return file.read(4) == b"ORTM"


def graphs(file: BinaryIO) -> Iterator[tuple[Item, int]]:
    """Each graph, with its depth. That of the main graph is 1."""

    def walk(holder: Item | None, depth: int) -> Iterator[tuple[Item, int]]:
        if graph := holder and holder.field(_GRAPH):
            yield graph, depth
            for node in graph.items(_NODES):
                for attribute in node.items(_ATTRIBUTES):
                    yield from walk(attribute, depth + 1)

    return walk(Item(file, 0).field(_MODEL), 1)


def weights(graph: Item) -> Iterator[Tensor]:
    """None counts as float16, since the file has them as the session will."""
    for tensor in graph.items(_INITIALIZERS):
        name = tensor.field(_NAME)
        yield Tensor(name.text() if name else b"", tensor.count(_RAW_DATA), False, None)


def nodes(graph: Item) -> Iterator[tuple[set[bytes], int]]:
    """The inputs of each node, and the number of strings in its attributes."""
    for node in graph.items(_NODES):
        inputs = {name.text() for name in node.items(_INPUTS)}
        yield inputs, sum(attribute.count(_STRINGS) for attribute in node.items(_ATTRIBUTES))
