"""Write the model that `lifeguard drill` uses when it is given none. Needs the onnx package.

    python scripts/make_drill_model.py lifeguard/_cli/drill/builtin.onnx

It is a chain of small kernels that share one weight: a few kilobytes on disk, yet a run is long
enough to be interrupted, and is split across the pool's threads.
"""

import sys
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

LAYERS = 64
ROWS = 8192
WIDTH = 32


def model() -> bytes:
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
    graph = helper.make_graph(nodes, "drill", [x], [y], [rotation])
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(model())
