"""What it costs to keep an object in another process, against the other ways to call one."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from multiprocessing.managers import BaseManager
from typing import Any

import loky
import numpy as np
import pebble
import psutil

import lifeguard
from benchmarks.comparison import Row, duration, ratio
from tests.isolation.engine import Engine

# Bytes, calls in a round, must and aim.
TRIPS = [
    ("16 B", 16, 300, 1.5, 1.0),
    ("600 kB", 600_000, 30, 0.4, 0.2),
    ("16 MB", 16_000_000, 2, 0.25, 0.1),
]


class Echo:
    @staticmethod
    def echo(value: Any) -> Any:
        return value


class Manager(BaseManager):
    pass


Manager.register("Echo", Echo)


def measure() -> Iterator[Row]:
    yield from round_trips()
    yield minilm()
    yield start()
    yield idle()
    yield from stopping()


def timed(function: Callable[[], object], calls: int) -> Callable[[], float]:
    def run() -> float:
        began = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - began) / calls

    return run


def round_trips() -> Iterator[Row]:
    spawn = get_context("spawn")
    with ExitStack() as stack:
        ours = stack.enter_context(lifeguard.isolate(Engine))
        standard = stack.enter_context(ProcessPoolExecutor(1, spawn))
        pebbles = stack.enter_context(pebble.ProcessPool(1, context=spawn))
        lokys = stack.enter_context(loky.ProcessPoolExecutor(1))
        peers = {
            "multiprocessing.managers": stack.enter_context(Manager(ctx=spawn)).Echo().echo,
            "ProcessPoolExecutor": lambda value: standard.submit(Echo.echo, value).result(),
            "pebble": lambda value: pebbles.schedule(Echo.echo, [value]).result(),
            "loky": lambda value: lokys.submit(Echo.echo, value).result(),
        }
        for name, size, calls, must, aim in TRIPS:
            array = np.ones(size // 4, np.float32)
            rounds = {
                peer: timed(lambda e=echo, a=array: e(a), calls) for peer, echo in peers.items()
            }
            fastest = min(rounds, key=lambda peer, r=rounds: min(r[peer]() for _ in range(5)))
            value, detail = ratio(timed(lambda a=array: ours.echo(a), calls), rounds[fastest])
            yield Row(
                f"isolate: an array of {name}, there and back",
                fastest,
                value,
                must,
                aim,
                detail=detail,
            )


def minilm() -> Row:
    from lifeguard.ort import InferenceSession
    from tests.ort import models
    from tests.ort.runs import with_threads

    path, feed = models.minilm(), models.minilm_feed(tokens=32)

    def load() -> InferenceSession:
        return InferenceSession(path, with_threads(1))

    with load() as here, lifeguard.isolate(load) as there:
        value, detail = ratio(
            timed(lambda: there.run(None, feed), 10), timed(lambda: here.run(None, feed), 10), 61
        )
    return Row("isolate: MiniLM at 32 tokens", "the same process", value, 1.07, detail=detail)


def start() -> Row:
    def ours() -> float:
        began = time.perf_counter()
        with lifeguard.isolate(lambda: {}):  # noqa: PIE807  (a lambda, so that cloudpickle loads)
            return time.perf_counter() - began

    importing = timed(
        lambda: subprocess.run([sys.executable, "-c", "import lifeguard"], check=True), 1
    )
    value, detail = ratio(ours, importing, 15)
    return Row("isolate: starting a bare worker", "import lifeguard", value, 1.5, detail=detail)


def idle() -> Row:
    with lifeguard.isolate(dict, memory_limit=1 << 30) as table:
        worker = psutil.Process(lifeguard.usage(table).pids[0])
        family = [worker, *worker.parents()[: sys.platform != "win32"]]
        time.sleep(0.2)
        before = sum(sum(each.num_ctx_switches()) for each in family)
        time.sleep(2)
        wakes = sum(sum(each.num_ctx_switches()) for each in family) - before
    return Row("isolate: an idle worker's wake-ups in 2 s", "", wakes, 0, unit="")


def stopping(trials: int = 30, limit: float = 0.05, grace: float = 0.05) -> Iterator[Row]:
    """The worker holds the GIL in native code."""
    from tests.isolation.engine import hold_the_gil

    let_go, gone = [], []
    with lifeguard.isolate(Engine, restart=True, grace=grace) as engine:
        for _ in range(trials):
            pid, due = engine.pid, time.monotonic() + limit
            try:
                with lifeguard.deadline(limit):
                    engine.do(hold_the_gil)
            except lifeguard.DeadlineError:
                let_go.append(time.monotonic() - due)
            while psutil.pid_exists(pid):
                time.sleep(0.001)
            gone.append(time.monotonic() - due - grace)
    for name, since, times, must in [
        ("a caller is let go", "its deadline", let_go, 10),
        ("a stuck worker is gone", "the end of its grace", gone, 100),
    ]:
        detail = f"the worst of {trials}; median {duration(statistics.median(times))}"
        yield Row(f"isolate: {name}", since, 1000 * max(times), must, unit=" ms", detail=detail)
