"""The threads behind queued runs and deadlines, as they come and go."""

import queue
import threading
import time
from functools import partial

import pytest

from lifeguard.ort import _deadlines, _workers
from tests.waiting import LIMIT, in_thread


@pytest.fixture(autouse=True)
def short_lived_threads(monkeypatch):
    monkeypatch.setattr(_workers, "_LINGER", 1e-4)
    monkeypatch.setattr(_deadlines, "_TICK", 1e-4)


def hand_over_repeatedly(hand_over):
    """From two threads, at gaps that meet the serving thread at each stage of its ending."""

    def repeat():
        done = queue.SimpleQueue()
        for turn in range(200):
            hand_over(partial(done.put, turn))
            assert done.get(timeout=LIMIT) == turn
            time.sleep(turn % 20 * 2e-5)

    for caller in [in_thread(repeat) for _ in range(2)]:
        caller.result()


def test_no_task_is_lost_to_a_thread_that_is_ending():
    hand_over_repeatedly(_workers.Workers("test").start)


def test_no_deadline_is_lost_to_a_thread_that_is_ending():
    deadlines = _deadlines.Deadlines()
    hand_over_repeatedly(lambda expire: deadlines.watch(expire, time.monotonic()))


def test_tasks_run_side_by_side_up_to_the_limit():
    workers = _workers.Workers("test")
    full, names = threading.Barrier(workers._limit, timeout=LIMIT), queue.SimpleQueue()

    def task():
        full.wait()
        names.put(threading.current_thread().name)

    for _ in range(3 * workers._limit):
        workers.start(task)
    assert {names.get(timeout=LIMIT) for _ in range(3 * workers._limit)} == {"test"}
