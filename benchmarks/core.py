"""The core against what people use in its place."""

import ctypes
import gc
import json
import os
import statistics
import subprocess
import sys
import threading
import time
import timeit
import tracemalloc
import weakref
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial

import lifeguard
from benchmarks.comparison import Row, duration, ratio

LOCK = "`with threading.Lock()`"


class ConditionCounter:
    """The usual hand-made guard: a closed flag and a count of calls, under a Condition."""

    def __init__(self) -> None:
        self.condition, self.calls, self.closed = threading.Condition(), 0, False

    def __enter__(self) -> None:
        with self.condition:
            if self.closed:
                raise RuntimeError("closed")
            self.calls += 1

    def __exit__(self, *exc_info: object) -> None:
        with self.condition:
            self.calls -= 1
            self.condition.notify_all()


def ignore(value: object) -> None:
    pass


def timer(statement: str, number: int = 20_000, **names: object) -> Callable[[], float]:
    # timeit turns the collector off, and programs do not.
    timed = timeit.Timer(statement, "gc.enable()", globals={"gc": gc, **names})
    return lambda: timed.timeit(number) / number


def against_lock(measure: str, statement: str, guard: object, *bounds: float) -> Row:
    value, detail = ratio(timer(statement, x=guard), timer("with x: pass", x=threading.Lock()))
    return Row(measure, LOCK, value, *bounds[:2], detail=detail)  # type: ignore[arg-type]


def lease() -> Row:
    twin, bounds = ("", (0.9, 0.45)) if lifeguard.ACCELERATED else (", Python twin", (5.0,))
    with lifeguard.Handle(1, ignore) as handle:
        return against_lock(f"`with handle.lease()`{twin}", "with x.lease(): pass", handle, *bounds)


def lease_in_python_twin() -> Row:
    command = [sys.executable, "-m", "benchmarks.core"]
    output = subprocess.check_output(command, env={**os.environ, "LIFEGUARD_PURE": "1"})
    return Row(**json.loads(output))


def other_guards() -> Iterator[Row]:
    from fastrlock.rlock import FastRLock
    from readerwriterlock.rwlock import RWLockFair

    yield against_lock("fastrlock", "with x: pass", FastRLock())
    yield against_lock("readerwriterlock, read side", "with x: pass", RWLockFair().gen_rlock())
    yield against_lock("a Condition and a counter", "with x: pass", ConditionCounter())


def guarded_call() -> Row:
    function = ctypes.CDLL(None).labs
    function.restype, function.argtypes = ctypes.c_long, [ctypes.c_long]
    with lifeguard.Handle(1, ignore) as handle:
        ours = timer("f(x)", f=lifeguard.guarded(function), x=handle)
        value, detail = ratio(ours, timer("f(x)", f=function, x=1))
    return Row("`guarded` ctypes call, one handle", "the bare call", value, 1.3, 1.1, detail=detail)


def make_and_close() -> Row:
    ours = timer("Handle(1, f).close()", 5000, Handle=lifeguard.Handle, f=ignore)
    theirs = timer("finalize(f, f, 1)()", 5000, finalize=weakref.finalize, f=ignore)
    value, detail = ratio(ours, theirs)
    against = "`weakref.finalize` made and run"
    return Row("make and close a handle", against, value, 6, 2, detail=detail)


def bytes_per_handle(count: int = 100_000) -> Row:
    handles: list[object] = [None] * count
    tracemalloc.start()
    for index in range(count):
        handles[index] = lifeguard.Handle(1, ignore)
    size = tracemalloc.get_traced_memory()[0] / count
    tracemalloc.stop()
    lifeguard.shutdown()
    return Row("bytes per open handle", "", size, 800, 400, unit="", detail="tracemalloc")


def time_shutdown(count: int) -> float:
    handles = [lifeguard.Handle(1, ignore) for _ in range(count)]
    gc.collect()
    start = time.perf_counter()
    report = lifeguard.shutdown()
    took = time.perf_counter() - start
    assert len(report.destroyed) == len(handles)
    return took


def shutdown_scaling() -> Iterator[Row]:
    for count, rounds in [(100_000, 7), (1_000_000, 3)]:
        sizes = partial(time_shutdown, count), partial(time_shutdown, count // 10)
        value, detail = ratio(*sizes, rounds)
        measure, against = f"shutdown of {count:,} handles", f"{count // 10:,} handles"
        yield Row(measure, against, value, 15, 11, detail=detail)


def import_time() -> Row:
    def importing(module: str) -> float:
        code = (
            f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
        )
        return float(subprocess.check_output([sys.executable, "-c", code]))

    took = statistics.median(importing("lifeguard") for _ in range(11))
    detail = "of which the standard library: " + duration(
        statistics.median(
            importing("concurrent.futures, ctypes, dataclasses, queue, typing") for _ in range(11)
        )
    )
    return Row("`import lifeguard`", "", took * 1000, unit=" ms", detail=detail)


def measure() -> Iterator[Row]:
    yield lease()
    yield lease_in_python_twin()
    yield from other_guards()
    yield guarded_call()
    yield make_and_close()
    yield bytes_per_handle()
    yield from shutdown_scaling()
    yield import_time()


if __name__ == "__main__":
    print(json.dumps(asdict(lease())))
