"""How many threads lifeguard starts, what they leave behind, and what it does with none."""

import sys
import textwrap

import pytest

from tests.children import run_clean

COUNTING = """
import asyncio, time, lifeguard
from lifeguard._platform import threads as cache
from tests.waiting import until

cache.LINGER = 3600  # however slow the machine, a thread stays warm
started, start = [], cache.start_new_thread
cache.start_new_thread = lambda *args: (started.append(None), start(*args))

def new():
    return lifeguard.Handle(1, id)

def started_by(function):
    for _ in range(3):
        function()
    before = len(started)
    for _ in range(200):
        function()
    return len(started) - before
"""

SHORTAGE = """
import asyncio, logging, sys, threading, lifeguard
from lifeguard._platform import threads as cache
from tests.waiting import LIMIT, in_thread, until

logging.disable()
start = cache.start_new_thread

def refuse(*_):
    raise RuntimeError("can't start new thread")

def run_short():
    cache.start_new_thread = refuse

def recover():
    cache.start_new_thread = start
"""


def run(opening, code):
    return run_clean(opening + textwrap.dedent(code))


@pytest.mark.parametrize(
    "close",
    [
        "new().close(timeout=60)",
        "asyncio.run(new().aclose())",
        "asyncio.run(new().aclose(cancel=False))",
        "asyncio.run(lifeguard.Slot(new()).aclose())",
    ],
)
def test_once_warm_an_idle_close_starts_no_thread(close):
    code = f"""
        from lifeguard._platform import timer
        timer.TICK = 3600  # nor does the timer's thread leave, to race with the next alarm
        print(started_by(lambda: {close}), len(started))
    """
    assert run(COUNTING, code) == ["0 1"]


def test_control_threads_that_do_not_linger_are_counted():
    code = """
        cache.LINGER = 0
        print(started_by(lambda: (asyncio.run(new().aclose()), until(lambda: not
        cache.task_numbers))))
    """
    assert run(COUNTING, code) == ["200"]


@pytest.mark.parametrize("hook_of", ["the resource", "the call"])
def test_with_no_threads_a_close_still_repeats_cancel(hook_of):
    code = f"""
        attempts, began, stop = [], threading.Event(), threading.Event()
        def cancel(_):
            attempts.append(None)
            if len(attempts) == 3:  # the others came too early to have any effect
                stop.set()
        hooks = {{{hook_of!r}: cancel}}
        handle = lifeguard.Handle("destroyed", print, cancel=hooks.get("the resource"))
        work = lambda _: (began.set(), stop.wait())
        in_thread(lifeguard.call, handle, work, cancel=hooks.get("the call"))
        began.wait()
        run_short()
        handle.close(timeout=LIMIT)
    """
    assert run(SHORTAGE, code) == ["destroyed"]


def test_with_no_threads_the_timer_outlives_a_hook_that_exits():
    code = """
        from lifeguard._platform.timer import Later, timer
        fired = []
        timer.watch(Later(print), 1e12)  # this keeps the timer's own thread
        until(lambda: timer._entries)
        run_short()
        for task in sys.exit, lambda: fired.append("during"):
            timer.watch(Later(task), 0)
        until(lambda: fired)
        recover()
        timer.watch(Later(lambda: fired.append("after")), 0)
        until(lambda: len(fired) == 2)
        print(*fired)
    """
    assert run(SHORTAGE, code) == ["during after"]


def test_with_no_threads_a_destructor_for_off_the_loop_still_runs():
    code = """
        async def main():
            lifeguard.Handle("destroyed", print, destroy_on="off-loop").close(wait=False)
            print("over")
        run_short()
        asyncio.run(main())
    """
    assert run(SHORTAGE, code) == ["destroyed", "over"]


def test_with_no_threads_a_destructor_whose_lock_is_held_is_not_lost():
    code = """
        lock = lifeguard.Limit(1)
        handle = lifeguard.Handle("destroyed", print, lock=lock)
        run_short()
        with lock:
            handle.close(wait=False)
            print("released")
        recover()
        with lifeguard.deadline(LIMIT):  # the first use of a thread since
            until(lambda: handle.destroyed)
        print("over")
    """
    assert run(SHORTAGE, code) == ["released", "destroyed", "over"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")
@pytest.mark.parametrize("on", ["lifeguard.submit(handle, sleep)", "pool.submit(sleep)"])
def test_under_gevent_a_thread_that_ends_leaves_no_descriptors(on):
    pytest.importorskip("gevent")
    code = f"""
        from gevent import monkey; monkey.patch_all()
        import gc, os, time, lifeguard
        from lifeguard._platform import threads as cache
        from tests.waiting import until

        cache.LINGER = 0
        count = lambda folder: len(os.listdir(f"/proc/self/{{folder}}"))
        def sleep(*_):
            time.sleep(0.001)  # this gives the thread a hub
            return count("fd")
        sleep()
        threads, fds = count("task"), count("fd")
        for _ in range(3):
            with lifeguard.Handle(1, None) as handle, lifeguard.ThreadPool(1) as pool:
                assert {on}.result() > fds
            until(lambda: count("task") == threads)
        gc.collect()
        print(count("fd") - fds)
    """
    assert run_clean(code) == ["0"]
