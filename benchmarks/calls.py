"""What it costs to be able to stop a call."""

import asyncio
import threading
import time
import timeit
import tracemalloc
from collections.abc import Iterator

# First, so that it turns telemetry off before onnxruntime loads.
from lifeguard.ort import InferenceSession

# isort: split
import onnxruntime

import lifeguard
from benchmarks.comparison import Row, ratio
from tests.ort import models
from tests.ort.runs import with_threads

RUN = "session.run(names, feed)"
RUNS = [
    ("one-node run, no deadline", RUN, 1.25, 1.1),
    ("the same through a Slot", "with slot.lease() as model: model.run(names, feed)", 1.3, 1.0),
    ("the same, each in a deadline of its own", f"with deadline(60): {RUN}", 2, 1.3),
    ("the same with timeout=", "session.run(names, feed, timeout=60)", 2, 1.3),
]


def measure() -> Iterator[Row]:
    for name, statement, must, aim in RUNS:
        value, detail = compare_runs(statement)
        yield Row(name, "stock", value, must, aim, detail=detail)

    with lifeguard.deadline(3600):
        value, detail = compare_runs(RUN)
    yield Row("the same, many inside one deadline", "stock", value, 2, 1.3, detail=detail)

    for name, tasks, keywords in [
        ("acall", 1, {}),
        ("acall with timeout= and cancel=", 1, {"timeout": 60, "cancel": id}),
        ("acall, 50 tasks at once", 50, {}),
    ]:
        value, detail = compare_awaits(tasks, keywords)
        yield Row(name, "asyncio.to_thread", value, 1.3, 1.0, detail=detail)

    yield Row("CPU in an idle second, 10,000 deadlines pending", "", idle_cpu() * 1e3, unit=" ms")
    yield Row("memory kept by 100,000 deadlines that ended", "", kept_memory() / 1e3, unit=" kB")


def compare_runs(statement, number=500):
    # One thread each: the idle session's pool would spin, and slow the other down.
    stock = onnxruntime.InferenceSession(models.tiny(), with_threads(1))
    session = InferenceSession(models.tiny(), with_threads(1))
    with lifeguard.Slot(session) as slot:
        scope = {"names": ["y"], "feed": models.FEED, "deadline": lifeguard.deadline, "slot": slot}
        ours = timeit.Timer(statement, globals=scope | {"session": session})
        theirs = timeit.Timer(RUN, globals=scope | {"session": stock})
        return ratio(
            lambda: ours.timeit(number) / number, lambda: theirs.timeit(number) / number, 101
        )


def compare_awaits(tasks, keywords, number=200):
    async def repeat(make):
        for _ in range(number // tasks):
            await make()

    async def timed(make):
        began = time.perf_counter()
        await asyncio.gather(*(repeat(make) for _ in range(tasks)))
        return (time.perf_counter() - began) / number

    with lifeguard.Handle(1, None) as handle, asyncio.Runner() as runner:
        return ratio(
            lambda: runner.run(timed(lambda: lifeguard.acall(handle, abs, **keywords))),
            lambda: runner.run(timed(lambda: asyncio.to_thread(abs, 1))),
            51,
        )


def idle_cpu():
    with lifeguard.Handle(1, None) as handle, lifeguard.ThreadPool(1) as pool:
        pool.submit((measured := threading.Event()).wait)
        for _ in range(10_000):
            lifeguard.submit(handle, abs, timeout=600, executor=pool)
        time.sleep(0.3)
        began = time.process_time()
        time.sleep(1)
        used = time.process_time() - began
        measured.set()
        return used


def kept_memory():
    tracemalloc.start()
    for _ in range(100_000):
        with lifeguard.deadline(3600):
            pass
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return kept
