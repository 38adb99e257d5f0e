"""Graphs and a SavedModel, built with TensorFlow's own Python API.

Run as a script, this writes them into a folder. The tests' own process then needs no tensorflow
module, and children prove that lifeguard.tf does not either.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

NUMERIC = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64
float16 float32 float64 complex64 complex128""".split()  # noqa: SIM905

FEATURES = np.random.default_rng(0).normal(size=(5, 8)).astype(np.float32)
WORDS = np.array(["a", "Grüße", "", "long " * 20, "z"], dtype=object)
FOREVER = {"steps": 2**62}


def graph_def(tf):
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph:
        tf.multiply(v1.placeholder(tf.float32, [None, 4], "x"), tf.constant(2.0), name="y")
        for name in [*NUMERIC, "string", "bfloat16"]:
            tf.identity(v1.placeholder(name, None, f"{name}_in"), f"{name}_out")
        tf.split(graph.get_tensor_by_name("x:0"), 2, axis=1, name="halves")

        # Both count to "steps" in small kernels, and "count" first tells "started" that it runs.
        # Neither loop uses a queue: docs/tensorflow.md says how that crashes TensorFlow itself.
        steps = v1.placeholder(tf.int64, [], "steps")
        started = v1.FIFOQueue(2**20, [tf.int32], shapes=[[]])
        started.dequeue("started")
        for name, first in ("count", [started.enqueue(1)]), ("quiet_count", []):
            with tf.control_dependencies(first):
                zero = tf.identity(tf.constant(0, tf.int64))
            [count] = tf.while_loop(lambda i: i < steps, lambda i: [i + 1], [zero])
            tf.identity(count, name)

        # "take" blocks until "put" has run. The queue keeps the tensor that it was fed.
        queue = v1.FIFOQueue(10, [tf.string])
        queue.enqueue(v1.placeholder(tf.string, None, "item"), "put")
        queue.dequeue("take")

        number = v1.placeholder(tf.int32, [], "number")
        with tf.control_dependencies([tf.Assert(tf.equal(number % 2, 0), ["odd", number, "!"])]):
            tf.identity(number, "even")

        square = v1.placeholder(tf.float32, [None, None], "square")
        tf.matmul(square, square, name="product")
    return graph.as_graph_def().SerializeToString()


def saved_model(tf, folder):
    """Save a model with variables, and return what TensorFlow itself computes with it."""
    rng = np.random.default_rng(1)
    model = tf.Module()
    model.hidden = tf.Variable(rng.normal(size=(8, 16)).astype(np.float32))
    model.last = tf.Variable(rng.normal(size=(16, 3)).astype(np.float32))

    @tf.function(input_signature=[tf.TensorSpec([None, 8]), tf.TensorSpec([None], tf.string)])
    def serve(features, words):
        scores = tf.nn.softmax(tf.tanh(features @ model.hidden) @ model.last)
        return {"scores": scores, "label": tf.argmax(scores, 1), "words": words + "!"}

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def negate(x):
        return {"x": -x}

    tf.saved_model.save(model, str(folder), {"serving_default": serve, "negate": negate})
    loaded = tf.saved_model.load(str(folder))
    outputs = loaded.signatures["serving_default"](features=FEATURES, words=tf.constant(WORDS))
    return {name: value.numpy() for name, value in outputs.items()}


def keras_and_large_models(tf, folder):
    model = tf.keras.Sequential([tf.keras.Input((8,)), tf.keras.layers.Dense(3)])
    tf.saved_model.save(model, str(folder / "keras saved"))
    model.export(str(folder / "keras exported"), verbose=False)

    large = tf.Module()
    large.weights = [tf.Variable(np.ones((512, 512), np.float32)) for _ in range(60)]

    @tf.function(input_signature=[tf.TensorSpec([])])
    def total(x):
        return {"y": x + sum(each[0, 0] for each in large.weights)}

    tf.saved_model.save(large, str(folder / "large"), {"serving_default": total})


if __name__ == "__main__":
    import tensorflow as tf

    folder = Path(sys.argv[1])
    (folder / "graph.pb").write_bytes(graph_def(tf))
    keras_and_large_models(tf, folder)
    (folder / "expected.pickle").write_bytes(pickle.dumps(saved_model(tf, folder / "saved modèl")))
