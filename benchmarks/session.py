"""The guarded session against the stock one."""

import threading
import time
import timeit
from collections.abc import Iterator

# First, so that it turns telemetry off before onnxruntime loads.
from lifeguard.ort import InferenceSession

# isort: split
import onnxruntime
from onnxruntime.capi._pybind_state import Fail

from benchmarks.comparison import Row, ratio
from lifeguard import CallCancelledError
from tests.ort import models
from tests.ort.runs import until_running, with_threads


def measure() -> Iterator[Row]:
    tiny = models.tiny()
    value, detail = compare_runs(tiny, ["y"], models.FEED, 1000)
    yield Row("guarded run, one-node model", "stock", value, 1.25, 1.1, detail=detail)

    value, detail = compare_runs(tiny, ["y"], models.FEED, 1000, timeout=60.0)
    yield Row("the same with timeout=", "stock", value, 2, 1.3, detail=detail)

    value, detail = compare_bound_runs(tiny, 2000)
    yield Row("run_with_iobinding, one-node model", "stock", value, 1.5, 1.0, detail=detail)

    minilm = models.minilm()
    value, detail = compare_runs(minilm, None, models.minilm_feed(), 5)
    yield Row("guarded run, MiniLM", "stock", value, 1.03, detail=detail)

    by_hand = "terminate, join and delete by hand"
    value, detail = compare_closes(models.slow(), models.FOREVER, 101)
    yield Row(
        "close during a run, a loop of small kernels", by_hand, value, 1.5, 1.1, detail=detail
    )

    value, detail = compare_closes(minilm, models.minilm_feed(8, 256), 21)
    yield Row("close during a run, MiniLM", by_hand, value, 1.5, 1.1, detail=detail)


def compare_runs(model, names, feed, number, timeout=None):
    # One thread each: the idle session's pool would spin, and slow the other down.
    stock = onnxruntime.InferenceSession(model, with_threads(1))
    with InferenceSession(model, with_threads(1)) as guarded:
        scope = {"stock": stock, "guarded": guarded, "names": names, "feed": feed}
        keyword = "" if timeout is None else f", timeout={timeout}"
        ours = timeit.Timer(f"guarded.run(names, feed{keyword})", globals=scope)
        theirs = timeit.Timer("stock.run(names, feed)", globals=scope)
        return ratio(
            lambda: ours.timeit(number) / number, lambda: theirs.timeit(number) / number, 101
        )


def compare_bound_runs(model, number):
    def timer(session):
        binding = session.io_binding()
        binding.bind_cpu_input("x", models.X)
        binding.bind_output("y")
        scope = {"session": session, "binding": binding}
        runs = timeit.Timer("session.run_with_iobinding(binding)", globals=scope)
        return lambda: runs.timeit(number) / number

    stock = onnxruntime.InferenceSession(model, with_threads(1))
    with InferenceSession(model, with_threads(1)) as guarded:
        return ratio(timer(guarded), timer(stock), 101)


def compare_closes(model, feed, rounds):
    def start(session, *options):
        def run(sessions):
            try:
                sessions.pop().run(None, feed, *options)
            except (CallCancelledError, Fail):
                return
            raise RuntimeError("the run ended before it was stopped")

        thread = threading.Thread(target=run, args=([session],))
        thread.start()
        until_running()
        time.sleep(0.01)
        return thread

    def guarded():
        session = InferenceSession(model, with_threads(1))
        thread = start(session)
        began = time.perf_counter()
        session.close()
        took = time.perf_counter() - began
        thread.join()
        return took

    def by_hand():
        session = onnxruntime.InferenceSession(model, with_threads(1))
        options = onnxruntime.RunOptions()
        thread = start(session, options)
        began = time.perf_counter()
        options.terminate = True
        thread.join()
        del session
        return time.perf_counter() - began

    return ratio(guarded, by_hand, rounds)
