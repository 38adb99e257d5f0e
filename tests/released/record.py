"""Writes a sample of each stored format, and the interface, with whichever lifeguard is imported.

Each folder in stored/ was written by the release that it is named for, and is never rewritten:
0.1.0 is commit 3cfd1bc, and 0.2.0 is commit 71e7f1b. At a release:

1. Run `python -m tests.released.record tests/released/stored/VERSION`.
2. Move names.json and commands.json from there up to stored/, since only the last release's count.
   Delete from them whatever the user docs do not show.
3. Add the new folder to test_formats.py.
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


def sessions(model):
    """Sessions of this model, which is a path or bytes, and multiplies by three."""
    from lifeguard import ort  # before onnxruntime, to turn its telemetry off

    # isort: split
    import onnxruntime

    from tests.released.subclass import Model

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    options.add_session_config_entry("anything.at.all", "yes")
    options.add_free_dimension_override_by_name("n", 1)
    providers = [("CPUExecutionProvider", {})]
    session = ort.InferenceSession(model, options, providers, name="mine", after_fork="reuse")
    session.label = "kept"
    session.disable_fallback()
    yield "configured", session

    ort.install()
    try:
        yield "installed", Model(model)
    finally:
        ort.uninstall()


def record_sessions(folder):
    """A pickle holds its model's absolute path. Protocol 0 is text, so that can be replaced."""
    from tests.ort import models

    model = folder.resolve() / "model.onnx"
    model.write_bytes(models.tiny(3))
    for name, session in sessions(model):
        with session:
            data = pickle.dumps(session, 0).replace(bytes(model.parent), b"/FOLDER")
        (folder / f"session_{name}.pickle").write_bytes(data)


def record(folder):
    folder.mkdir(exist_ok=True)
    documents = {
        "names": {name: interface.describe(name, inherited=False) for name in interface.MODULES},
        "commands": interface.describe_commands(),
    }
    for name in programs.COMMANDS:
        with tempfile.TemporaryDirectory() as scratch:
            documents[name] = programs.output(name, scratch)
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document, indent=1) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--lifeguard-baseline=baseline.json", "--lifeguard-update-baseline"]
        programs.run_leaky_suite(scratch, *flags).check_returncode()
        (folder / "baseline.json").write_bytes(Path(scratch, "baseline.json").read_bytes())
    record_sessions(folder)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
