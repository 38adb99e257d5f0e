"""What the plugin adds to a suite of short tests, with numpy and onnxruntime imported.

`suites.py` measures watching on public suites.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tests.ort import models

from .comparison import Row, duration, ratio

# Every test has a function-scoped fixture, makes and leases a handle, and runs a one-node model.
SUITE = """
import numpy as np
import onnxruntime
import pytest

import lifeguard
import lifeguard.ort


@pytest.fixture(scope="session")
def model():
    with lifeguard.ort.InferenceSession("model.onnx") as session:
        yield session


@pytest.fixture
def buffer():
    with lifeguard.Handle(np.ones((1, 4), np.float32), id) as handle:
        yield handle


@pytest.mark.parametrize("number", range(1000))
def test_run(model, buffer, number):
    with buffer.lease() as x:
        assert model.run(None, {"x": x * number})[0][0, 0] == 2 * number
"""
HOLES = "ROWS = [bytes(600) for _ in range(1_000_000)][::2]"
KNOWN = [
    {"test": f"test_suite.py::test_run[{n}]", "kind": "fd", "function": f"app.f{n}", "count": 1}
    for n in range(20_000)
]


# Prints the median time of the first and of the last tenth of the tests, from setup to verdict.
TIMER = """
import statistics, time
import pytest

times = []

@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    start = time.perf_counter()
    try:
        return (yield)
    finally:
        times.append(time.perf_counter() - start)

def pytest_unconfigure():
    tenth = len(times) // 10
    print(statistics.median(times[:tenth]), statistics.median(times[-tenth:]))
"""
PLUGIN = ["-p", "_lifeguard_pytest"]
NO_PLUGIN = ["-p", "empty"]  # for a `-p`, pytest takes time to search the entry points
WATCH = "--lifeguard-watch=all"


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(models.tiny())
        Path(folder, "test_suite.py").write_text(SUITE)
        Path(folder, "test_one.py").write_text("def test_it(): pass")
        Path(folder, "test_long.py").write_text(SUITE.replace("1000", "10_000"))
        Path(folder, "test_holes.py").write_text(SUITE + HOLES)
        Path(folder, "known.json").write_text(json.dumps({"version": 2, "known": KNOWN}))
        Path(folder, "timer.py").write_text(TIMER)
        Path(folder, "empty.py").touch()
        env = os.environ | {
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": str(Path(folder, "bytecode")),
        }

        def pytest(*args: str) -> bytes:
            command = [sys.executable, "-m", "pytest", "-q", *args]
            return subprocess.check_output(command, cwd=folder, env=env)

        def run(*args: str) -> float:
            start = time.perf_counter()
            pytest(*args)
            return time.perf_counter() - start

        def cost(file: str, flags: list[str], rounds: int) -> tuple[float, str]:
            return ratio(lambda: run(file, *PLUGIN, *flags), lambda: run(file, *NO_PLUGIN), rounds)

        value, detail = cost("test_one.py", [], 21)
        yield Row("pytest with no flag, one test", "no plugin", value, must=1.03, detail=detail)
        value, detail = cost("test_suite.py", ["--lifeguard"], 9)
        yield Row("`pytest --lifeguard`, 1,000 tests", "no plugin", value, must=1.1, detail=detail)
        value, detail = cost("test_suite.py", [WATCH], 3)
        yield Row(f"`pytest {WATCH}`, 1,000 tests", "no plugin", value, detail=detail)

        output = pytest("test_long.py", "-p", "timer", *PLUGIN, WATCH)
        first, last = map(float, output.split()[-2:])
        name = f"`{WATCH}`, a test in the last 1,000 of 10,000"
        detail = f"{duration(last)} against {duration(first)}"
        yield Row(name, "the first 1,000", last / first, must=1.15, detail=detail)

        def typical(*args: str) -> float:
            return float(pytest(*args, "-p", "timer", *PLUGIN, WATCH).split()[-1])

        for name, args in [
            ("a heap with 500,000 holes", ["test_holes.py"]),
            ("a baseline of 20,000 entries", ["test_suite.py", "--lifeguard-baseline=known.json"]),
        ]:
            value, detail = ratio(partial(typical, *args), partial(typical, "test_suite.py"), 3)
            yield Row(f"`{WATCH}`, a test with {name}", "without", value, must=1.15, detail=detail)
