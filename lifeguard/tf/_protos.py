"""The few fields of TensorFlow's protocol buffers that are needed here.

The generated classes cannot be imported without all of tensorflow. A parser skips the fields that
it does not know, so these partial declarations read and write the same bytes. On the wire a map is
a list of key and value messages.
"""

from collections.abc import Iterable
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# message: {field: (number, type)}, where a type in a list is repeated
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "MetaGraphDef": {"signature_def": (5, ["SignatureEntry"])},
    "SignatureEntry": {"key": (1, "string"), "value": (2, "SignatureDef")},
    "SignatureDef": {"inputs": (1, ["TensorEntry"]), "outputs": (2, ["TensorEntry"])},
    "TensorEntry": {"key": (1, "string"), "value": (2, "TensorInfo")},
    "TensorInfo": {"name": (1, "string")},
    "RunOptions": {"timeout_in_ms": (2, "int64"), "inter_op_thread_pool": (3, "int32")},
    "TensorProto": {
        "dtype": (1, "int32"),
        "tensor_shape": (2, "TensorShapeProto"),
        "string_val": (8, ["bytes"]),
    },
    "TensorShapeProto": {"dim": (2, ["Dim"])},
    "Dim": {"size": (1, "int64")},
}


def _declare() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="partial.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            field = message.field.add(name=field_name, number=number)
            if isinstance(kind, list):
                field.label, kind = field.LABEL_REPEATED, kind[0]
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, kind
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    # A pool of our own, so that nothing clashes with tensorflow's declarations.
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _declare()


def signature(meta_graph: bytes, name: str) -> tuple[dict[str, str], dict[str, str]]:
    """A signature's inputs and outputs, each mapping keys, in order, to tensor names.

    A sparse or ragged tensor is made of several, and its name is empty.
    """
    entries = _CLASSES["MetaGraphDef"].FromString(meta_graph).signature_def
    signatures = {entry.key: entry.value for entry in entries}
    if name not in signatures:
        known = sorted(key for key in signatures if not key.startswith("__"))
        raise ValueError(f"the model has no signature {name!r}; it has {known}")
    return _names(signatures[name].inputs), _names(signatures[name].outputs)


def _names(entries: Iterable[Any]) -> dict[str, str]:
    return dict(sorted((entry.key, entry.value.name) for entry in entries))


def run_options(timeout_in_ms: int) -> bytes:
    return bytes(_CLASSES["RunOptions"](timeout_in_ms=timeout_in_ms).SerializeToString())


def run_on_this_thread() -> bytes:
    return bytes(_CLASSES["RunOptions"](inter_op_thread_pool=-1).SerializeToString())


def string_tensor(dtype: int, shape: Iterable[int], items: Iterable[bytes]) -> bytes:
    dimensions = {"dim": [{"size": size} for size in shape]}
    tensor = _CLASSES["TensorProto"](dtype=dtype, tensor_shape=dimensions, string_val=items)
    return bytes(tensor.SerializeToString())
