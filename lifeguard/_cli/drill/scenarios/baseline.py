"""Before any hazard: does the model work in a stock session, and how long does it take?"""

import contextlib
import io
import threading
import time
from collections.abc import Iterable
from typing import Any

import onnxruntime

from lifeguard.ort._model import damage

from .. import feed as feeds
from ..plan import dim_flags
from ..stage import Stage
from ..subject import Sample, agree, load

_MOST_TIMED_RUNS = 8
_TIMING_SECONDS = 1

# The seconds that a run may take. The drill makes about a hundred.
_BRIEF = 2  # on made-up inputs, while there are smaller ones to try
_LONGEST = 30  # on any made-up inputs
_PATIENT = 300  # on the user's own, and for the load


def measure(stage: Stage) -> None:
    plan = stage.plan
    _bound(stage, _PATIENT, "loading the model", f"{plan.model} did not load in {_PATIENT} s")
    started = time.perf_counter()
    session = _load(stage)
    load_seconds = time.perf_counter() - started
    feed, sizes, first = _first_run(stage, session)
    times: list[float] = []
    while len(times) < _MOST_TIMED_RUNS and sum(times) < _TIMING_SECONDS:
        stage.allow(_LONGEST if plan.inputs is None else _PATIENT)
        started = time.perf_counter()
        last = session.run(None, feed)
        times.append(time.perf_counter() - started)
    repeatable = agree(first, last)
    Sample(feed, first if repeatable else None).save(plan)
    stage.report(
        if_hung="",
        version=onnxruntime.__version__,
        inputs=_describe(feed),
        sizes=sizes,
        repeatable=repeatable,
        load_seconds=load_seconds,
        run_seconds=min(times),  # too long a figure would aim the trials past the end of a run
    )
    stage.arm()


def _bound(stage: Stage, seconds: float, doing: str, if_hung: str) -> None:
    """A kernel cannot be stopped, so the limit is on this whole process."""
    stage.report(doing=doing, if_hung=if_hung)
    stage.allow(seconds)


def _first_run(stage: Stage, session: Any) -> tuple[feeds.Feed, dict[str, int], list[Any]]:
    """Find a feed that the model runs on. Return it, its symbolic sizes and the outputs."""
    plan = stage.plan
    failure = None
    try:
        candidates: Iterable[list[feeds.Made]]
        if plan.inputs is None:
            candidates = feeds.candidates(session.get_inputs(), plan.dimensions)
        else:
            candidates = [[(feeds.read(plan.inputs), {})]]
        for series in candidates:
            try:
                return _run_the_largest(stage, session, series)
            except Exception as error:
                feed, sizes = series[0]
                advice = "" if plan.inputs else f" ({_advice(feed, sizes)})"
                inputs = ", ".join(_describe(feed))
                failure = failure or f"the model does not run on {inputs}{advice}: {error}"
    except (ValueError, MemoryError) as error:
        failure = failure or str(error)
    stage.end("not run", str(failure))


def _run_the_largest(
    stage: Stage, session: Any, series: list[feeds.Made]
) -> tuple[feeds.Feed, dict[str, int], list[Any]]:
    """The first that runs briefly. Failing that, the smallest that runs is given longer."""
    slow = None
    for feed, sizes in series[:-1]:
        options = onnxruntime.RunOptions()
        alarm = threading.Timer(_BRIEF, setattr, [options, "terminate", True])
        alarm.start()
        try:
            return feed, sizes, _run(stage, session, (feed, sizes), options)
        except Exception:
            if options.terminate:
                slow = feed, sizes
            elif slow is None:
                raise
        finally:
            alarm.cancel()
    try:
        return *series[-1], _run(stage, session, series[-1], None)
    except Exception:
        if slow is None:
            raise
    return *slow, _run(stage, session, slow, None)


def _run(stage: Stage, session: Any, made: feeds.Made, options: Any) -> list[Any]:
    inputs = ", ".join(_describe(made[0]))
    if stage.plan.inputs is None:
        seconds, whose, advice = _LONGEST, "made-up inputs", _advice(*made)
    else:
        seconds, whose, advice = _PATIENT, "inputs", "pass smaller ones with --inputs"
    if_hung = f"a run on the {whose} {inputs} did not finish in {seconds} s; {advice}"
    _bound(stage, seconds, f"running on {inputs}", if_hung)
    outputs: list[Any] = session.run(None, made[0], options)
    return outputs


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
