"""A process that has a session forks. The child exits normally, and the parent carries on."""

import os
import signal
import sys
from typing import Any

import onnxruntime

from ..stage import Stage
from ..subject import Sample, load

_THREADS = 4  # the hazard is in the pool, which a small machine would hardly have


def unguarded(stage: Stage) -> None:
    _play(stage, onnxruntime.InferenceSession)


def guarded(stage: Stage) -> None:
    from lifeguard.ort import InferenceSession

    _play(stage, InferenceSession)


def _play(stage: Stage, session_type: Any) -> None:
    sample = Sample.restore(stage.plan)
    session = load(session_type, stage.plan, _THREADS)
    session.run(None, sample.feed)
    stage.arm()
    child = os.fork()
    if not child:
        sys.exit()
    # An alarm is not inherited, and the child may hang before it could set its own.
    signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGALRM))
    stage.report(forked_status=os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    stage.allow(stage.plan.patience)
    sample.check(stage, session)
