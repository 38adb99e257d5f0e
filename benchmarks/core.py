"""The core against what people use in its place."""

import asyncio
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
import warnings
import weakref
from collections.abc import Callable, Iterator
from ctypes.util import find_library
from dataclasses import asdict, replace
from functools import partial

import lifeguard
from benchmarks.comparison import Row, duration, ratio
from tests.core import shapes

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
    twin, bounds = ("", (0.9, 0.45)) if lifeguard.ACCELERATED else (", Python twin", ())
    with lifeguard.Handle(1, ignore) as handle:
        return against_lock(f"`with handle.lease()`{twin}", "with x.lease(): pass", handle, *bounds)


def locked_leases() -> Iterator[Row]:
    for name, lock in [("Lock()", lifeguard.Lock()), ("Limit(4)", lifeguard.Limit(4))]:
        with lifeguard.Handle(1, ignore, lock=lock) as handle:
            yield against_lock(
                f"the same with `lock={name}`", "with x.lease(): pass", handle, 1.5, 1
            )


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


class Wrapper:
    """What a finalizer is attached to."""


def make_and_close() -> Iterator[Row]:
    def compare(measure: str, ours: str, against: str, theirs: str, *bounds: float) -> Row:
        value, detail = ratio(timer(ours, 5000, **names), timer(theirs, 5000, **names))
        return Row(measure, against, value, *bounds[:2], detail=detail)  # type: ignore[arg-type]

    bare = ctypes.CDLL(find_library("c"), use_errno=True).labs
    bare.restype, bare.argtypes = ctypes.c_long, [ctypes.c_void_p]
    with (
        lifeguard.Library(find_library("c")) as libc,
        lifeguard.Handle(1, ignore) as owner,
        warnings.catch_warnings(action="ignore", category=ResourceWarning),
    ):
        names = {
            "Handle": lifeguard.Handle,
            "finalize": weakref.finalize,
            "Wrapper": Wrapper,
            "address": 2**40,
            "f": ignore,
            "owner": owner,
            "bare": bare,
            "guarded": libc.function("labs", ctypes.c_long, [ctypes.c_void_p]),
        }
        yield compare(
            "make and close a handle",
            "Handle(address, f).close()",
            "`weakref.finalize` made and run",
            "finalize(f, f, address)()",
            *(2, 1),
        )
        yield compare(
            "the same with an owner, and a `Library` function as destructor",
            "Handle(address, guarded, owner=owner).close()",
            "finalize with the bare function",
            "finalize(f, bare, address)()",
            *(2.5, 1.5),
        )
        for how, argument in [
            ("with its warning filtered out", ""),
            ("with `warn=False`", "False"),
        ]:
            yield compare(
                f"made with an owner, then dropped, {how}",
                f"Handle(address, f, owner=owner{argument and ', warn=False'})",
                "finalize, dropped",
                "finalize(Wrapper(), f, address)",
                *(3, 1.5),
            )


def bytes_per_handle(count: int = 100_000) -> Row:
    handles: list[object] = [None] * count
    tracemalloc.start()
    for index in range(count):
        handles[index] = lifeguard.Handle(1, ignore)
    size = tracemalloc.get_traced_memory()[0] / count
    tracemalloc.stop()
    lifeguard.shutdown()
    return Row("bytes per open handle", "", size, 800, 250, unit="", detail="tracemalloc")


def time_shutdown(count: int) -> float:
    handles = [lifeguard.Handle(1, ignore) for _ in range(count)]
    gc.collect()
    start = time.perf_counter()
    report = lifeguard.shutdown()
    took = time.perf_counter() - start
    assert len(report.destroyed) == len(handles)
    return took


def time_close_of_children(count: int) -> float:
    scope = lifeguard.Scope()
    for _ in range(count):
        lifeguard.Handle(1, ignore, owner=scope)
    gc.collect()
    start = time.perf_counter()
    scope.close()
    return time.perf_counter() - start


def time_waiters(count: int) -> float:
    """Tasks in line for one Limit, each of which is handed the place in turn."""

    async def use(handle: lifeguard.Handle[int]) -> None:
        async with handle.alease():
            await asyncio.sleep(0)

    async def main() -> float:
        with lifeguard.Handle(1, ignore, lock=lifeguard.Limit(1)) as handle:
            start = time.perf_counter()
            await asyncio.gather(*(use(handle) for _ in range(count)))
            return time.perf_counter() - start

    gc.collect()
    return asyncio.run(main())


def scaling() -> Iterator[Row]:
    for measure, timed, count, rounds in [
        ("shutdown of {:,} handles", time_shutdown, 100_000, 7),
        ("close of {:,} children", time_close_of_children, 100_000, 7),
        ("{:,} waiters for one lock", time_waiters, 4000, 7),
    ]:
        value, detail = ratio(partial(timed, count), partial(timed, count // 10), rounds)
        yield Row(measure.format(count), f"{count // 10:,}", value, 15, 10, detail=detail)


def time_shape(shape: Callable[[int], object], count: int) -> float:
    gc.collect()
    gc.disable()  # whether a full pass falls within a run says nothing of the shape
    try:
        start = time.process_time()
        shape(count)
        return time.process_time() - start
    finally:
        gc.enable()


def growth(count: int = 2000) -> Iterator[Row]:
    """The median and the worst of many shapes, and each other one that misses."""
    rows = []
    gc.freeze()
    for name, shape in {**shapes.SHAPES, **shapes.THREADED}.items():
        large, small = partial(time_shape, shape, count), partial(time_shape, shape, count // 10)
        value, detail = ratio(large, small, 3)
        rows.append(Row(name, f"{count // 10:,}", value, 15, 12, detail=detail))
    gc.unfreeze()
    rows.sort(key=lambda row: row.value)
    measure = f"{count:,} edges, shares, transfers, swaps or leases: the {{}} of {len(rows)} shapes"
    *others, worst = rows
    yield replace(rows[len(rows) // 2], measure=measure.format("median"), detail="")
    yield replace(worst, measure=measure.format("worst"), detail=worst.measure)
    yield from (row for row in others if row.verdict == "MISSED")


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
    yield from locked_leases()
    yield lease_in_python_twin()
    yield from other_guards()
    yield guarded_call()
    yield from make_and_close()
    yield bytes_per_handle()
    yield from scaling()
    yield from growth()
    yield import_time()


if __name__ == "__main__":
    print(json.dumps(asdict(lease())))
