"""A request is given up while it is inside one kernel, which would run for many minutes.

ONNX Runtime looks at its terminate flag only between kernels.
"""

import os
import time

import numpy as np
import onnxruntime

import lifeguard

from ..plan import STUCK_MODEL
from ..stage import Stage, Traffic
from ..subject import isolated

_WINDOW = 512  # of the model's one pooling kernel
_ENDLESS = {"x": np.ones((1, 1, 2 * _WINDOW, 2 * _WINDOW), np.float32)}
_QUICK = {"x": np.ones((1, 1, _WINDOW, _WINDOW), np.float32)}
_DEADLINE, _GRACE = 0.5, 0.5  # seconds


def unguarded(stage: Stage) -> None:
    session = onnxruntime.InferenceSession(STUCK_MODEL, providers=["CPUExecutionProvider"])
    options = onnxruntime.RunOptions()
    traffic = Traffic(lambda: session.run(None, _ENDLESS, options))
    stage.arm()
    traffic.start()
    traffic.began.wait()
    time.sleep(_DEADLINE)
    options.terminate = True
    traffic.join(_GRACE)
    if traffic.is_alive():
        stage.report(verdict="hung", detail="the run went on after it was told to terminate")
        os._exit(1)


def guarded(stage: Stage) -> None:
    with isolated(stage, STUCK_MODEL, grace=_GRACE) as session:
        [expected] = session.run(None, _QUICK)
        stage.arm()
        try:
            with lifeguard.deadline(_DEADLINE):
                session.run(None, _ENDLESS)
        except lifeguard.DeadlineError:
            stage.allow_a_start()
        if not np.array_equal(session.run(None, _QUICK)[0], expected):
            stage.end("corrupted", "the next request got a wrong answer")
