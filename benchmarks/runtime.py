"""Runtime, over the C API, against the stock package."""

import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.comparison import Row, ratio
from lifeguard.ort import Runtime
from tests.ort import models

_THREADS = min(4, os.cpu_count() or 1)


def _timer(session: Any, feed: dict[str, Any], runs: int) -> Callable[[], float]:
    def time_runs() -> float:
        # Each side has a pool whose idle threads spin for a while. Let the other's fall asleep.
        time.sleep(0.1)
        session.run(None, feed)
        start = time.perf_counter()
        for _ in range(runs):
            session.run(None, feed)
        return (time.perf_counter() - start) / runs

    return time_runs


def _compare(
    label: str,
    model: Any,
    feed: dict[str, Any],
    runs: int,
    unload: bool,
    must: float | None = None,
    aim: float | None = None,
) -> Row:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _THREADS
    stock = onnxruntime.InferenceSession(model, options)
    with Runtime(threads=_THREADS, unload=unload) as runtime:
        session = runtime.session(model)
        np.testing.assert_array_equal(session.run(None, feed)[0], stock.run(None, feed)[0])
        value, detail = ratio(_timer(session, feed, runs), _timer(stock, feed, runs))
    name = "Runtime(unload=True)" if unload else "Runtime"
    return Row(f"{name} run, {label}", "stock", value, must, aim, detail=detail)


def measure() -> Iterator[Row]:
    minilm = models.minilm()
    for unload in (False, True):
        yield _compare("MiniLM, 128 tokens", minilm, models.minilm_feed(1, 128), 5, unload, 1.05)
    yield _compare("MiniLM, 16 tokens", minilm, models.minilm_feed(1, 16), 20, False, 1.05, 1.0)
    yield _compare("one-node model", models.tiny(), models.FEED, 2000, False, 3, 0.5)
    yield _compare("one-node model", models.tiny(), models.FEED, 200, True)
