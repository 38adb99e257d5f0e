"""The constants that a load computes: a file of 100 bytes can ask for a mask of a gigabyte.

A load runs each node whose inputs are constant, and keeps the results that other nodes use. Their
shapes can follow from any operator, so ONNX Runtime is asked for them. It loads a *probe*: a model
with those results as its outputs, with only the nodes that lead to them, and with inputs in place
of large weights. Field numbers are onnx.proto's.

Shape inference runs no kernel, but it cannot follow a shape that is itself computed. For those
results a second probe is folded, if they take only the operators that exporters compute shapes
with. No other kernel may run, since the model may be meant for an isolated process: `Div` of the
least int64 by -1 would kill this one.
"""

from __future__ import annotations

import itertools
import math
import os
import re
from collections import ChainMap, defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, TypeAlias

from onnxruntime import GraphOptimizationLevel, SessionOptions

from lifeguard import LifeguardError

from .._dropin.session import InferenceSession
from .._model import protobuf
from .._model.protobuf import GRAPH, OPSET_IMPORT, Field, encode

_IR_VERSION = 1  # a field of the model
_NODE, _INITIALIZER, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 5, 11, 12  # of a graph
_INPUT, _OUTPUT, _OPERATOR, _ATTRIBUTE, _DOMAIN = 1, 2, 4, 5, 7  # of a node
_TENSOR, _SUBGRAPH = 5, 6  # of an attribute; its lists come after these
_DIMS, _DATA_TYPE, _TENSOR_NAME = 1, 2, 8  # of a tensor
_NAME, _TYPE = 1, 2  # of a graph's input or output
_TENSOR_TYPE, _ELEMENT, _SHAPE, _DIM, _DIM_VALUE = 1, 1, 2, 1, 1  # on the way down from that type

_BUILT_IN = b"", b"ai.onnx", b"com.microsoft"
_NEVER_FOLDED = b"Bernoulli", b"DequantizeLinear", b"Multinomial", b"Random"  # names' beginnings
_SAFE_TO_RUN = re.compile(
    rb"Add|And|Cast|Concat|Constant|ConstantOfShape|Equal|Expand|Gather|Greater|Identity|Less|Mul|"
    rb"Neg|Not|Range|Reshape|Shape|Size|Slice|Squeeze|Sub|Tile|Transpose|Trilu|Unsqueeze|Where"
)
_SMALL = 1024  # bytes; a larger tensor holds no shape
_LARGEST_FOLD = "optimization.constant_folding_max_output_size_in_bytes", str(1 << 16)
# As loaded: the CPU widens half floats. The other types have their width in their name.
_BITS = {"bfloat16": 32, "bool": 8, "double": 64, "float": 32, "float16": 32, "string": 256}


@dataclass(eq=False)
class _Value:
    """A constant, or a value whose shape is the same in every run."""

    name: bytes  # in the probe, where all the subgraphs are in one
    definition: bytes  # a field of the probe's graph
    is_constant: bool
    stored: int | None = None  # a weight's bytes, as loaded
    sources: tuple[_Value, ...] = ()
    is_safe: bool = True  # to fold here


_Scope: TypeAlias = ChainMap[bytes, _Value | None]


def added_bytes(file: BinaryIO) -> int:
    """The bytes of the computed constants, less those of the weights that they replace."""
    reader = _Reader(file)
    model = reader.index(Field(0, 0, file.seek(0, os.SEEK_END)))
    for graph in model[GRAPH]:
        reader.read_graph(graph, ChainMap())
    results = [value for value in reader.kept if value.sources]
    probe = partial(_sizes, reader.values, reader.copy(model[OPSET_IMPORT]))
    sizes = probe(results, GraphOptimizationLevel.ORT_DISABLE_ALL)
    unknown = [value for value, size in sizes.items() if size is None and value.is_safe]
    sizes |= probe(unknown, GraphOptimizationLevel.ORT_ENABLE_BASIC)
    replaced = _needed(reader.values, results).difference(reader.kept)
    return max(sum(filter(None, sizes.values())) - sum(value.stored or 0 for value in replaced), 0)


def _needed(values: list[_Value], results: list[_Value]) -> set[_Value]:
    needed = set(results)
    for value in reversed(values):
        if value in needed:
            needed.update(value.sources)
    return needed


def _sizes(
    values: list[_Value], opsets: bytes, results: list[_Value], level: Any
) -> dict[_Value, int | None]:
    if not results:
        return {}
    needed = _needed(values, results)
    # The outputs of a node have one definition between them.
    graph = [*dict.fromkeys(value.definition for value in values if value in needed)]
    graph += [encode(_GRAPH_OUTPUT, encode(_NAME, value.name)) for value in results]
    probe = encode(_IR_VERSION, 8) + encode(GRAPH, b"".join(graph)) + opsets
    options = SessionOptions()
    options.graph_optimization_level = level
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry(*_LARGEST_FOLD)  # of a larger result, it finds only the shape
    try:
        with _open(probe, options) as session:
            return dict(zip(results, map(_tensor_bytes, session.get_outputs()), strict=True))
    except LifeguardError:
        raise
    except Exception:  # the model is broken, or is not for this onnxruntime; its load will say so
        return {}


def _open(probe: bytes, options: Any) -> InferenceSession:
    load = partial(
        InferenceSession, probe, options, ["CPUExecutionProvider"], name="probe", enable_fallback=0
    )
    try:
        return load()
    except RuntimeError as error:
        if "use_per_session_threads" not in str(error):
            raise
    # The program has made global thread pools.
    options.use_per_session_threads, options.intra_op_num_threads = False, 0
    return load()


def _tensor_bytes(output: Any) -> int | None:
    """None if its shape is not known. One whose rank is not known looks like a scalar."""
    kind = re.fullmatch(r"tensor\(([a-z]+(\d*).*)\)", output.type)
    if (
        kind is None
        or not output.shape
        or not all(isinstance(length, int) for length in output.shape)
    ):
        return None
    return int(math.prod(output.shape)) * (_BITS.get(kind[1]) or int(kind[2])) // 8


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._names = (b"%d" % number for number in itertools.count())
        self.values: list[_Value] = []  # each comes after its sources
        self.kept: dict[_Value, None] = {}  # the constants that runs use

    def read_graph(self, graph: Field, outer: _Scope) -> None:
        parts, scope = self.index(graph), outer.new_child()
        for each in parts[_GRAPH_INPUT]:
            scope[self._text(self.index(each)[_NAME])] = self._input(each)
        for each in parts[_INITIALIZER]:
            tensor = protobuf.read_tensor(self._file, (), each)
            scope[tensor.name] = self._weight(each, tensor)
        for each in parts[_NODE]:
            self._read_node(each, scope)
        self._keep(
            [scope.get(self._text(self.index(each)[_NAME])) for each in parts[_GRAPH_OUTPUT]]
        )

    def _read_node(self, node: Field, scope: _Scope) -> None:
        parts = self.index(node)
        operator = self._text(parts[_OPERATOR])
        inputs = [self._text([each]) for each in parts[_INPUT]]
        outputs = [self._text([each]) for each in parts[_OUTPUT]]
        sources = {name: scope.get(name) for name in inputs if name}
        known = {name: value for name, value in sources.items() if value is not None}
        is_known = len(known) == len(sources) and self._text(parts[_DOMAIN]) in _BUILT_IN
        for attribute in parts[_ATTRIBUTE]:
            for held in protobuf.fields(self._file, attribute.start, attribute.end):
                if held.number == _TENSOR and operator == b"Constant" and outputs:
                    scope[outputs[0]] = self._weight(
                        held, protobuf.read_tensor(self._file, (), held)
                    )
                    return
                if held.number == _SUBGRAPH:
                    self.read_graph(held, scope)
                    is_known = False
                if held.number > _SUBGRAPH:
                    break
        takes_constants = all(value.is_constant for value in known.values())
        is_folded = is_known and (takes_constants or operator in (b"Shape", b"Size"))
        is_folded = is_folded and not operator.startswith(_NEVER_FOLDED)
        if not is_folded:
            self._keep(list(known.values()))
        if is_known:
            names = {output: next(self._names) for output in outputs if output}
            links = [encode(_INPUT, name and known[name].name) for name in inputs]
            links += [encode(_OUTPUT, name and names[name]) for name in outputs]
            rest = self.copy(parts[_OPERATOR] + parts[_ATTRIBUTE] + parts[_DOMAIN])
            definition = encode(_NODE, b"".join(links) + rest)
            used = tuple(known.values())
            is_safe = not is_folded or bool(_SAFE_TO_RUN.fullmatch(operator))
            is_safe = is_safe and all(value.is_safe for value in used)
            for output, name in names.items():
                value = _Value(name, definition, is_folded, sources=used, is_safe=is_safe)
                scope[output] = self._add(value)

    def _input(self, described: Field) -> _Value | None:
        """None unless it is a tensor with a fixed shape."""
        types = self.index(described)[_TYPE]
        shapes = self._inside(self._inside(types, _TENSOR_TYPE), _SHAPE)
        dims = self._inside(shapes, _DIM)
        if not shapes or len(self._inside(dims, _DIM_VALUE)) < len(dims):
            return None
        name = next(self._names)
        definition = encode(_GRAPH_INPUT, encode(_NAME, name) + self.copy(types))
        return self._add(_Value(name, definition, is_constant=False))

    def _weight(self, message: Field, tensor: protobuf.Tensor) -> _Value:
        name = next(self._names)
        if tensor.size <= _SMALL and tensor.extent is None:
            content = protobuf.read(self._file, message)
            definition = encode(_INITIALIZER, content + encode(_TENSOR_NAME, name))  # the last wins
        else:
            element, dims = b"", b""
            for part in protobuf.fields(self._file, message.start, message.end):
                if part.number > _DATA_TYPE:
                    break
                for number in protobuf.read_integers(self._file, part):
                    if part.number == _DIMS:
                        dims += encode(_DIM, encode(_DIM_VALUE, number))
                    else:
                        element = encode(_ELEMENT, number)
            kind = encode(_TYPE, encode(_TENSOR_TYPE, element + encode(_SHAPE, dims)))
            definition = encode(_GRAPH_INPUT, encode(_NAME, name) + kind)
        stored = 2 * tensor.size if tensor.is_half_float else tensor.size
        return self._add(_Value(name, definition, is_constant=True, stored=stored))

    def _add(self, value: _Value) -> _Value:
        self.values.append(value)
        return value

    def _keep(self, values: list[_Value | None]) -> None:
        self.kept.update((value, None) for value in values if value and value.is_constant)

    def index(self, message: Field) -> dict[int, list[Field]]:
        """A message's fields, by number."""
        found = defaultdict(list)
        for part in protobuf.fields(self._file, message.start, message.end):
            found[part.number].append(part)
        return found

    def copy(self, parts: list[Field]) -> bytes:
        return b"".join(encode(part.number, protobuf.read(self._file, part)) for part in parts)

    def _inside(self, messages: list[Field], number: int) -> list[Field]:
        return [part for message in messages for part in self.index(message)[number]]

    def _text(self, parts: list[Field]) -> bytes:
        return protobuf.read(self._file, parts[-1]) if parts else b""
