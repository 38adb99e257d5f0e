"""Real signals and real stack overflows. tests/proof injects them at every line."""

import signal

import pytest

import lifeguard
from tests.children import run_clean

needs_timers = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs SIGALRM")


@needs_timers
@pytest.mark.skipif(not lifeguard.ACCELERATED, reason="the Python twin may leak on Ctrl-C")
@pytest.mark.parametrize("lock", ["Lock()", "Limit(1)"])
def test_ctrl_c_leaves_no_lock_held(lock):
    code = f"""
        import signal, lifeguard
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        lock, held = lifeguard.{lock}, 0
        for i in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 2e-5 + i * 1e-7)
                while True:
                    with lock:
                        pass
            except KeyboardInterrupt:
                held += len(lock._holders())
        print(held)
    """
    assert run_clean(code) == ["0"]


@pytest.mark.parametrize("options", ["", "lock=lock", "owner=scope"])
def test_a_runaway_recursion_skips_no_destructor(options):
    code = f"""
        import threading, lifeguard
        made, freed, lock, scope = [], [], lifeguard.Lock(), lifeguard.Scope()
        def free(value):
            freed.append(value)
        def walk(depth):
            made.append(lifeguard.Handle(depth, free, {options}))
            with made[-1], made[-1].lease():
                walk(depth + 1)
        def request():
            try:
                walk(0)
            except RecursionError:
                print("caught")
        thread = threading.Thread(target=request)
        thread.start()
        thread.join()
        report = lifeguard.shutdown()
        print(report.abandoned, report.errors, sorted(freed) == list(range(len(freed))))
        print(len(freed) >= len(made) > 100)
    """
    assert run_clean(code) == ["caught", "[] [] True", "True"]


def test_a_deferred_destructor_that_had_no_stack_does_not_keep_the_lock():
    code = """
        import sys, threading, lifeguard
        lock = lifeguard.Lock()
        lease = (handle := lifeguard.Handle(1, None, lock=lock)).lease()
        lifeguard.Handle("destroyed", print, lock=lock).close(wait=False)
        def dive():
            try:
                dive()
            except RecursionError:
                lease.release()
        dive()
        def take():
            with lock:
                print("taken")
        thread = threading.Thread(target=take)
        thread.start()
        thread.join()
    """
    assert sorted(run_clean(code, timeout=20)) == ["destroyed", "taken"]


@needs_timers
def test_a_signal_handler_may_close_a_pool_during_submit():
    code = """
        import signal, lifeguard
        signal.signal(signal.SIGALRM, lambda *_: pool.close())
        for i in range(100):
            pool = lifeguard.ThreadPool(1)
            signal.setitimer(signal.ITIMER_REAL, 2e-4 + i * 3e-6)
            try:
                while True:
                    pool.submit(int)
            except lifeguard.ClosedError:
                pool.close()
        print("returned")
    """
    assert run_clean(code) == ["returned"]


@pytest.mark.parametrize("end", ["pool.shutdown(wait=False)", "pass"])
def test_the_exit_runs_a_pools_queued_tasks(end):
    code = f"""
        import time, lifeguard
        def until_the_exit():
            while not lifeguard.exiting():
                time.sleep(0.001)
        pool = lifeguard.ThreadPool(1)
        pool.submit(until_the_exit)
        pool.submit(print, "ran")
        {end}
    """
    assert run_clean(code) == ["ran"]
