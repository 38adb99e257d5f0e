"""Naming what is wrong with a model, where TensorFlow reports only the symptom."""

import contextlib
from pathlib import Path

from ._api import DATA_LOSS, OUT_OF_RANGE, TensorFlowError

_LFS_POINTER = b"version https://git-lfs"
_MISSING_VARIABLE = "Could not find variable"


def in_graph_def(data: bytes) -> str | None:
    if problem := _stand_in(data[:100]):
        return f"the GraphDef {problem}"
    starts_with_a_node = data.startswith(b"\n")
    return f"the GraphDef may be cut short, at {len(data)} bytes" if starts_with_a_node else None


def in_saved_model(folder: Path, error: TensorFlowError) -> str | None:
    graph, variables = folder / "saved_model.pb", folder / "variables"
    with contextlib.suppress(OSError):  # the load's own message covers these
        if folder.is_file():
            return f"{str(folder)!r} is a file; give a SavedModel's folder, as model.export() makes"
        for path in filter(Path.is_file, [graph, *sorted(variables.glob("variables.*"))]):
            with path.open("rb") as file:
                if problem := _stand_in(file.read(100)):
                    return f"{str(path)!r} {problem}"
    if error.code not in (DATA_LOSS, OUT_OF_RANGE):
        return None
    subject = f"a file in {str(variables)!r}" if "Restore" in error.message else repr(str(graph))
    return f"{subject} is cut short or damaged; download or copy it again"


def in_run(error: TensorFlowError) -> str | None:
    if _MISSING_VARIABLE not in error.message:
        return None
    return (
        "the SavedModel does not restore this variable. That happens to a Keras 3 model saved by "
        "tf.saved_model.save(model, path); save it with model.export(path)"
    )


def _stand_in(start: bytes) -> str | None:
    """Recognise what a failed download leaves in a file's place."""
    if not start:
        return "is empty (0 bytes); download or export it again"
    if start.startswith(_LFS_POINTER):
        return "is a Git LFS pointer, not the data; fetch that with `git lfs pull`"
    return None
