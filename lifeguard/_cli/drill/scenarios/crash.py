"""One request makes a kernel crash. Then the next request has to be answered.

The kernel divides the least int64 by -1, which an x86 processor traps.
"""

from typing import Any

import numpy as np
import onnxruntime

import lifeguard

from ..plan import CRASHING_MODEL
from ..stage import Stage
from ..subject import isolated

_FATAL = {"a": np.array([-(2**63)], np.int64), "b": np.array([-1], np.int64)}
_FINE = {"a": np.array([6], np.int64), "b": np.array([3], np.int64)}


def unguarded(stage: Stage) -> None:
    _play(stage, onnxruntime.InferenceSession(CRASHING_MODEL, providers=["CPUExecutionProvider"]))


def guarded(stage: Stage) -> None:
    with isolated(stage, CRASHING_MODEL) as session:
        _play(stage, session)


def _play(stage: Stage, session: Any) -> None:
    session.run(None, _FINE)
    stage.arm()
    try:
        session.run(None, _FATAL)
    except lifeguard.CrashedError:
        stage.allow_a_start()
    except Exception as error:  # a build that checks its divisions
        stage.end("skipped", f"this onnxruntime refuses the division ({type(error).__name__})")
    if session.run(None, _FINE) != [2]:
        stage.end("corrupted", "the next request got a wrong answer")
