"""Writes the files in stored/, from whichever lifeguard is imported.

Those in the repository came from commit 3cfd1bc with LIFEGUARD_PURE=1, and are never rewritten.
To pin a later release, run `python -m tests.released.record FOLDER` on it, with a new folder.
"""

import json
import pickle
import sys
import tempfile
from pathlib import Path

from tests.released import interface, programs

STORED = Path(__file__).parent / "stored"


def stored(name):
    return json.loads((STORED / f"{name}.json").read_text())


def sessions():
    from lifeguard.ort import InferenceSession  # before onnxruntime, to turn its telemetry off

    # isort: split
    import onnxruntime

    from tests.ort import models

    yield "plain", InferenceSession(models.tiny())

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("anything.at.all", "yes")
    options.add_free_dimension_override_by_name("n", 1)
    providers = [("CPUExecutionProvider", {})]
    session = InferenceSession(models.tiny(3), options, providers, name="mine", after_fork="reuse")
    session.label = "kept"
    session.disable_fallback()
    yield "configured", session


def session_from_a_file(folder):
    """A pickle holds its model's absolute path. Protocol 0 is text, so that can be replaced."""
    from lifeguard.ort import InferenceSession
    from tests.ort import models

    path = Path(folder, "tiny.onnx")
    path.write_bytes(models.tiny())
    with InferenceSession(path) as session:
        return pickle.dumps(session, 0).replace(folder.encode(), b"/FOLDER")


def record(folder):
    documents = {
        "names": {name: interface.describe(name, inherited=False) for name in interface.MODULES},
        "commands": interface.describe_commands(),
    }
    for name in programs.COMMANDS:
        with tempfile.TemporaryDirectory() as scratch:
            documents[name] = programs.output(name, scratch)
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document, indent=1) + "\n")
    for name, session in sessions():
        with session:
            (folder / f"session_{name}.pickle").write_bytes(pickle.dumps(session, 4))
    with tempfile.TemporaryDirectory() as scratch:
        (folder / "session_file.pickle").write_bytes(session_from_a_file(scratch))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
