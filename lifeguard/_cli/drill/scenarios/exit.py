"""The program ends while a daemon thread is running the model."""

from typing import Any

import onnxruntime

from ..stage import Stage
from ..subject import Sample, load


def unguarded(stage: Stage) -> None:
    _play(stage, onnxruntime.InferenceSession)


def guarded(stage: Stage) -> None:
    from lifeguard.ort import InferenceSession

    _play(stage, InferenceSession)


def _play(stage: Stage, session_type: Any) -> None:
    feed = Sample.restore(stage.plan).feed
    session = load(session_type, stage.plan)
    stage.mid_run(lambda: session.run(None, feed))
