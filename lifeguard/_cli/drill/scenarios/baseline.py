"""Before any hazard: does the model work in a stock session, and how long does it take?"""

import contextlib
import io
import time
from typing import Any

import onnxruntime

from lifeguard.ort._model import damage

from .. import feed as feeds
from ..plan import dim_flags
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
    feed, sizes, first = _first_run(stage, session)
    times: list[float] = []
    while len(times) < _MOST_TIMED_RUNS and sum(times) < _TIMING_SECONDS:
        started = time.perf_counter()
        last = session.run(None, feed)
        times.append(time.perf_counter() - started)
    repeatable = agree(first, last)
    Sample(feed, first if repeatable else None).save(plan)
    stage.report(
        version=onnxruntime.__version__,
        inputs=_describe(feed),
        sizes=sizes,
        repeatable=repeatable,
        load_seconds=load_seconds,
        run_seconds=min(times),  # too long a figure would aim the trials past the end of a run
    )
    stage.arm()


def _first_run(stage: Stage, session: Any) -> tuple[feeds.Feed, dict[str, int], list[Any]]:
    """Find a feed that the model runs on. Return it, its symbolic sizes and the outputs."""
    plan = stage.plan
    failure = None
    try:
        for feed, sizes in (
            feeds.candidates(session.get_inputs(), plan.dimensions)
            if plan.inputs is None
            else [(feeds.read(plan.inputs), {})]
        ):
            try:
                return feed, sizes, session.run(None, feed)
            except Exception as error:
                advice = "" if plan.inputs else f" ({_advice(feed, sizes)})"
                inputs = ", ".join(_describe(feed))
                failure = failure or f"the model does not run on {inputs}{advice}: {error}"
    except (ValueError, MemoryError) as error:
        failure = failure or str(error)
    stage.end("not run", str(failure))


def _advice(feed: feeds.Feed, sizes: dict[str, int]) -> str:
    values = f"pass real values with --inputs FILE.npz, which holds {', '.join(feed)}"
    return f"change the sizes in {flags}, or {values}" if (flags := dim_flags(sizes)) else values


def _describe(feed: feeds.Feed) -> list[str]:
    return [f"{name} {array.dtype}{list(array.shape)}" for name, array in feed.items()]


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
        damage.explain(error, plan.model)
        stage.end("not run", f"cannot load {plan.model}: {error}")
    if plan.provider not in session.get_providers():
        reason = printed.getvalue().replace("*", "") or "check that its libraries are installed"
        stage.end("not run", f"{plan.provider} did not start: {reason}")
    return session
