"""Models for tests and benchmarks, as serialized bytes, and their inputs."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

X = np.arange(4, dtype=np.float32).reshape(1, 4)
FEED = {"x": X}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%064d\nsize 9000\n" % 0


def build(nodes, inputs, outputs, initializers=(), **properties):
    graph = helper.make_graph(nodes, "graph", inputs, outputs, list(initializers))
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=8, **properties
    ).SerializeToString()


def tensor(name, shape, element=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, element, shape)


def tiny(factor=2):
    """One node: y = factor * x, for a float32 x of shape [n, 4]."""
    return build(
        [helper.make_node("Mul", ["x", "factor"], ["y"])],
        [tensor("x", ["n", 4])],
        [tensor("y", ["n", 4])],
        [numpy_helper.from_array(np.float32(factor), "factor")],
    )


def identity(element, shape=None):
    """y = x, for one TensorProto element type."""
    return build(
        [helper.make_node("Identity", ["x"], ["y"])],
        [tensor("x", shape, element)],
        [tensor("y", shape, element)],
    )


def layers(count=1, size=25_000, value=1):
    """y = x + count * value, with `count` separate weights of `size` floats."""
    names = ["x", *(f"t{i}" for i in range(1, count)), "y"]
    return build(
        [helper.make_node("Add", [names[i], f"w{i}"], [names[i + 1]]) for i in range(count)],
        [tensor("x", [1])],
        [tensor("y", [size])],
        [numpy_helper.from_array(np.full(size, value, "f"), f"w{i}") for i in range(count)],
    )


ZERO = {"x": np.zeros(1, np.float32)}  # for `layers`


def wide():
    """Four bytes of output from as much memory as `widen` asks for."""
    return build(
        [
            helper.make_node("Expand", ["x", "n"], ["t"]),
            helper.make_node("ReduceMax", ["t"], ["y"]),
        ],
        [tensor("x", [1]), tensor("n", [1], TensorProto.INT64)],
        [tensor("y", [1])],
    )


def widen(megabytes):
    return {**ZERO, "n": np.array([megabytes << 18], np.int64)}


def save_external(model, path, **options):
    """Write a model, with its weights in "weights.bin" beside it."""
    path.with_name("weights.bin").unlink(missing_ok=True)  # onnx would append
    options = {"location": "weights.bin", **options}
    onnx.save(onnx.load_from_string(model), path, save_as_external_data=True, **options)
    return path


def slow(size=128):
    """A loop of small MatMuls that can be stopped between any two. Feed it `steps(n)`.

    Its output "y" is the float32 scalar n. A step takes some tens of microseconds.
    """
    flag = TensorProto.BOOL
    square = [size, size]
    body = helper.make_graph(
        [
            helper.make_node("Identity", ["go"], ["go_on"]),
            helper.make_node("MatMul", ["state", "eye"], ["product"]),
            helper.make_node("Add", ["product", "one"], ["next"]),
        ],
        "step",
        [tensor("i", [], TensorProto.INT64), tensor("go", [], flag), tensor("state", square)],
        [tensor("go_on", [], flag), tensor("next", square)],
    )
    return build(
        [
            helper.make_node("Loop", ["steps", "true", "zeros"], ["last"], body=body),
            helper.make_node("ReduceMax", ["last"], ["y"], keepdims=0),
        ],
        [tensor("steps", [], TensorProto.INT64)],
        [tensor("y", [])],
        [
            numpy_helper.from_array(np.array(True), "true"),
            numpy_helper.from_array(np.float32(1), "one"),
            numpy_helper.from_array(np.zeros(square, np.float32), "zeros"),
            numpy_helper.from_array(np.eye(size, dtype=np.float32), "eye"),
        ],
    )


def steps(count):
    return {"steps": np.array(count, np.int64)}


FOREVER = steps(2**62)  # a run of `slow()` that ends only when it is stopped


def minilm():
    """The path of all-MiniLM-L6-v2 (90 MB), downloaded on first use."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def minilm_feed(batch=1, tokens=16):
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, tokens), dtype=np.int64)
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }
