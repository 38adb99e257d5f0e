"""The cache of threads, its lanes and the timer, as their threads come and go."""

import queue
import threading
import time
from functools import partial

import pytest

from lifeguard._platform import threads as cache
from lifeguard._platform import timer
from lifeguard._platform.lanes import Lanes
from lifeguard._platform.timer import Later as Alarm
from tests.waiting import LIMIT, in_thread, until


@pytest.fixture(autouse=True)
def short_lived_threads(monkeypatch):
    monkeypatch.setattr(cache, "LINGER", 1e-4)
    monkeypatch.setattr(timer, "TICK", 1e-4)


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
    hand_over_repeatedly(cache.threads.start)


@pytest.mark.parametrize("width", [1, 6])
def test_no_task_is_lost_to_a_thread_that_is_leaving_its_lane(width):
    lanes = Lanes(width, cache.threads.start)
    hand_over_repeatedly(partial(lanes.start, "resource"))
    until(lambda: not lanes.by_key)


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
    lanes, width = Lanes(6, cache.threads.start), 6
    full, threads = threading.Barrier(width, timeout=LIMIT), queue.SimpleQueue()
    queued = threading.Event()

    def task():
        assert queued.wait(LIMIT)
        full.wait()
        threads.put(threading.current_thread())

    for _ in range(3 * width):
        lanes.start("resource", task)
    queued.set()
    assert len({threads.get(timeout=LIMIT) for _ in range(3 * width)}) == width
