"""Before any hazard: does the model work in a stock session, and how long does it take?"""

import contextlib
import io
import time
from typing import Any

import onnxruntime

from .. import feed as feeds
from ..stage import Stage
from ..subject import Sample, agree, load

_MOST_TIMED_RUNS = 8
_TIMING_SECONDS = 1


def measure(stage: Stage) -> None:
    stage.allow(0)  # nothing is known yet about how slow this model is
    plan = stage.plan
    started = time.perf_counter()
    session = _load(stage)
    load_seconds = time.perf_counter() - started
    try:
        if plan.inputs is None:
            feed, sizes = feeds.make_up(session.get_inputs(), plan.dimensions)
        else:
            feed, sizes = feeds.read(plan.inputs), {}
    except (ValueError, MemoryError) as error:
        stage.end("not run", str(error))
    inputs = [f"{name} {array.dtype}{list(array.shape)}" for name, array in feed.items()]
    try:
        first = session.run(None, feed)
        times: list[float] = []
        while len(times) < _MOST_TIMED_RUNS and sum(times) < _TIMING_SECONDS:
            started = time.perf_counter()
            last = session.run(None, feed)
            times.append(time.perf_counter() - started)
    except Exception as error:
        advice = "" if plan.inputs else " (choose others with --dim or --inputs)"
        stage.end("not run", f"the model does not run on {', '.join(inputs)}{advice}: {error}")
    repeatable = agree(first, last)
    Sample(feed, first if repeatable else None).save(plan)
    stage.report(
        version=onnxruntime.__version__,
        inputs=inputs,
        sizes=sizes,
        repeatable=repeatable,
        load_seconds=load_seconds,
        run_seconds=min(times),  # too long a figure would aim the trials past the end of a run
    )
    stage.arm()


def _load(stage: Stage) -> Any:
    plan = stage.plan
    available = onnxruntime.get_available_providers()
    if plan.provider not in available:
        stage.end("not run", f"onnxruntime has no {plan.provider} (it has {', '.join(available)})")
    try:
        # When a provider fails, the stock class prints why and falls back to the CPU.
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            session = load(onnxruntime.InferenceSession, plan)
    except Exception as error:
        stage.end("not run", f"cannot load {plan.model}: {error}")
    if plan.provider not in session.get_providers():
        reason = printed.getvalue().replace("*", "") or "check that its libraries are installed"
        stage.end("not run", f"{plan.provider} did not start: {reason}")
    return session
