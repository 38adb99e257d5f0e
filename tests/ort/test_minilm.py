"""A real transformer: all-MiniLM-L6-v2."""

import numpy as np
import onnxruntime
import pytest

import lifeguard
from lifeguard.ort import InferenceSession
from tests import children
from tests.ort import models
from tests.ort.runs import native_session, until_running
from tests.waiting import LIMIT, in_thread

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def path():
    return models.minilm()


def test_the_outputs_are_identical_to_stock(path):
    stock = onnxruntime.InferenceSession(path)
    with InferenceSession(path) as session:
        for feed in models.minilm_feed(), models.minilm_feed(8, 100):
            [expected] = stock.run(None, feed)
            np.testing.assert_array_equal(session.run(None, feed)[0], expected, strict=True)
            np.testing.assert_array_equal(session.submit(None, feed).result()[0], expected)


def test_closing_from_another_thread_in_mid_run(path):
    for _ in range(5):
        session = InferenceSession(path)
        alive = native_session(session)
        run = in_thread(session.run, None, models.minilm_feed(32, 512))
        until_running()
        session.close()
        assert alive() is None
        error = run.exception(LIMIT)
        assert type(error) is lifeguard.CallCancelledError
        assert "terminate flag" in str(error.__cause__)


@pytest.mark.parametrize(
    ("where", "tunables"), [("main", ""), ("worker", "glibc.malloc.arena_max=1")]
)
def test_memory_comes_back_over_fifty_cycles(path, where, tunables):
    [first, worst] = children.run_clean(
        """
        import sys
        from lifeguard.ort import InferenceSession
        from tests.ort import models, runs

        feed = models.minilm_feed(4, 64)
        closed, embeddings, levels = [], [], []
        for _ in range(50):
            with InferenceSession(sys.argv[1]) as session:
                if sys.argv[2] == "main":
                    embeddings.append(session.run(None, feed)[0][0, 0].copy())
                else:
                    embeddings.append(session.submit(None, feed).result()[0][0, 0].copy())
            closed.append(session)
            levels.append(runs.resident_bytes())
        print(levels[0], max(levels), sep="\\n")
        """,
        path,
        where,
        timeout=200,
        env={**children.UNPOISONED, "GLIBC_TUNABLES": tunables},
    )
    assert int(worst) <= 1.1 * int(first)
