"""Write the models that `lifeguard drill` ships. Needs the onnx package.

    python scripts/make_drill_model.py lifeguard/_cli/drill

The built-in one is a chain of small kernels that share one weight: a few kilobytes on disk, yet a
run is long enough to be interrupted, and is split across the pool's threads.
"""

import sys
from pathlib import Path

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

LAYERS = 64
ROWS = 8192
WIDTH = 32
WINDOW = 512


def builtin() -> bytes:
    nodes, value = [], "x"
    for layer in range(LAYERS):
        result = "y" if layer == LAYERS - 1 else f"t{layer}"
        nodes.append(helper.make_node("MatMul", [value, "w"], [f"m{layer}"]))
        nodes.append(helper.make_node("Tanh", [f"m{layer}"], [result]))
        value = result
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", ROWS, WIDTH])
        for name in "xy"
    )
    rotation = numpy_helper.from_array(np.roll(np.eye(WIDTH, dtype=np.float32), 1, axis=0), "w")
    return serialize(helper.make_graph(nodes, "drill", [x], [y], [rotation]))


def crash() -> bytes:
    a, b, y = (helper.make_tensor_value_info(name, TensorProto.INT64, [1]) for name in "aby")
    division = helper.make_node("Div", ["a", "b"], ["y"])
    return serialize(helper.make_graph([division], "crash", [a, b], [y]))


def stuck() -> bytes:
    """One kernel, whose time grows with the window's area times that of the input."""
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 1, None, None]) for name in "xy"
    )
    pool = helper.make_node("LpPool", ["x"], ["y"], kernel_shape=[WINDOW, WINDOW], p=3)
    return serialize(helper.make_graph([pool], "stuck", [x], [y]))


def serialize(graph: GraphProto) -> bytes:
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


if __name__ == "__main__":
    for make in builtin, crash, stuck:
        Path(sys.argv[1], f"{make.__name__}.onnx").write_bytes(make())
