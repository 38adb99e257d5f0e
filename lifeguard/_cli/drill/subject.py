"""The model under test, as a child sees it."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import lifeguard

from .feed import Feed
from .plan import Plan
from .stage import Stage

_FATAL_ONLY = 4  # a stopped run is logged as an error
_TOLERANCE = 1e-3  # a GPU may choose other kernels for another session


def load(session_type: Any, plan: Plan, threads: int = 0) -> Any:
    """Make a stock or a guarded session, with the same arguments."""
    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return session_type(plan.model, options, providers=[(plan.provider, plan.provider_options)])


def isolated(stage: Stage, model: str, **options: Any) -> Any:
    """A session in a worker that restarts, on the CPU."""

    def load_there() -> Any:
        from lifeguard.ort import InferenceSession

        return InferenceSession(model, providers=["CPUExecutionProvider"])

    try:
        return lifeguard.isolate(load_there, restart=True, **options)
    except ImportError:
        stage.end("skipped", "needs cloudpickle and psutil (the isolate extra)")


class Sample:
    """A feed, and the stock session's outputs for it: None if they vary from run to run."""

    def __init__(self, feed: Feed, outputs: list[Any] | None) -> None:
        self.feed = feed
        self.outputs = outputs

    def save(self, plan: Plan) -> None:
        Path(plan.folder, "sample").write_bytes(pickle.dumps(self))

    @staticmethod
    def restore(plan: Plan) -> "Sample":
        sample: Sample = pickle.loads(Path(plan.folder, "sample").read_bytes())
        return sample

    def check(self, stage: Stage, session: Any) -> None:
        """End the trial unless `session` gives the stock session's answer."""
        outputs = session.run(None, self.feed)
        if self.outputs is not None and not agree(outputs, self.outputs):
            stage.end("corrupted", "the outputs differ from the stock session's")


def agree(first: Any, second: Any) -> bool:
    """Compare outputs: tensors, and sequences and maps of them."""
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(agree(first[k], second[k]) for k in first)
    if isinstance(first, list):
        return len(first) == len(second) and all(map(agree, first, second))
    first, second = np.asarray(first), np.asarray(second)
    if first.dtype.kind != "f" or first.shape != second.shape:
        return np.array_equal(first, second)
    return np.allclose(first, second, _TOLERANCE, _TOLERANCE, equal_nan=True)
