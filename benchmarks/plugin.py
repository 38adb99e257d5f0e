"""What `--lifeguard` adds to a suite of 1,000 short tests, with numpy and onnxruntime imported."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tests.ort import models

from .comparison import Row, ratio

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


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(models.tiny())
        Path(folder, "test_suite.py").write_text(SUITE)

        def run(*flags: str) -> float:
            start = time.perf_counter()
            command = [sys.executable, "-m", "pytest", "-q", *flags]
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
            return time.perf_counter() - start

        value, detail = ratio(lambda: run("--lifeguard"), lambda: run("-p", "no:lifeguard"), 41)
    yield Row("`pytest --lifeguard`, 1,000 tests", "no plugin", value, must=1.1, detail=detail)
