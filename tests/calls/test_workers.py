"""The threads behind queued calls and deadlines, as they come and go."""

import queue
import threading
import time
from functools import partial

import pytest

from lifeguard._calls import timer, workers
from tests.waiting import LIMIT, in_thread, until


@pytest.fixture(autouse=True)
def short_lived_threads(monkeypatch):
    monkeypatch.setattr(workers, "LINGER", 1e-4)
    monkeypatch.setattr(timer, "TICK", 1e-4)


class Alarm:
    def __init__(self, action):
        self._on_time = action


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


@pytest.mark.parametrize("width", [1, workers.PER_RESOURCE])
def test_no_task_is_lost_to_a_thread_that_is_ending(monkeypatch, width):
    monkeypatch.setattr(workers, "PER_RESOURCE", width)
    pool = workers.Workers()
    hand_over_repeatedly(partial(pool.start_in_turn, "resource"))
    until(lambda: not pool._lanes)


def test_no_deadline_is_lost_to_a_thread_that_is_ending():
    clock = timer.Timer()
    hand_over_repeatedly(lambda action: clock.watch(Alarm(action), time.monotonic()))


def test_no_deadline_is_lost_to_a_thread_that_is_dozing():
    clock = timer.Timer()
    clock.watch(distant := Alarm(pytest.fail), time.monotonic() + 3600)
    hand_over_repeatedly(lambda action: clock.watch(Alarm(action), time.monotonic()))
    clock.forget(distant)
    until(lambda: clock._vacancy)


def test_tasks_run_side_by_side_up_to_the_width_of_their_lane():
    pool, width = workers.Workers(), workers.PER_RESOURCE
    full, threads = threading.Barrier(width, timeout=LIMIT), queue.SimpleQueue()
    queued = threading.Event()

    def task():
        assert queued.wait(LIMIT)
        full.wait()
        threads.put(threading.current_thread())

    for _ in range(3 * width):
        pool.start_in_turn("resource", task)
    queued.set()
    assert len({threads.get(timeout=LIMIT) for _ in range(3 * width)}) == width
