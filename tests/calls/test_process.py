"""Fork, exit, signals, and a process that can start no thread."""

import os
import textwrap

import pytest

import lifeguard
from lifeguard import ACCELERATED
from lifeguard._calls.stopper import Stopper
from tests import children

SETUP = """
import os, signal, sys, threading, warnings
import lifeguard
from lifeguard import DeadlineError, Handle, call, deadline, submit
from tests.calls.engine import Engine
from tests.waiting import in_thread, until

warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
engine = Engine()
handle = Handle(engine, lambda _: print("destroyed"), warn=False)

def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__

def work(target, **options):
    return call(target, Engine.work, cancel=Engine.interrupt, **options)

def wait_for(pid):
    assert os.waitpid(pid, 0)[1] == 0
"""

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def run(body, *args):
    return children.run_clean(SETUP + textwrap.dedent(body), *args, env={"PYTHONUNBUFFERED": "1"})


@forks
def test_a_child_has_its_own_timer_and_workers_and_none_of_the_parents_jobs():
    lines = run(
        """
        options = {"cancel": Engine.interrupt, "timeout": 60}
        futures = [submit(handle, Engine.work, **options) for _ in range(99)]
        until(lambda: engine.working)
        for future in futures:
            future.add_done_callback(lambda _, pid=os.getpid(): pid == os.getpid() or print("both"))
        if not (pid := os.fork()):
            with Handle(Engine(), None) as own:
                print(outcome(work, own, timeout=0.02), submit(own, type).result().__name__)
            sys.exit(outcome(submit, handle, type) != "ForkedError")
        wait_for(pid)
        print(any(future.done() for future in futures))
        """
    )
    assert lines == ["DeadlineError Engine", "False", "destroyed"]


@forks
def test_a_child_forked_inside_a_deadline_is_still_under_it():
    lines = run(
        """
        with deadline(0.3):
            if not (pid := os.fork()):
                with Handle(Engine(), None) as own:
                    print(outcome(work, own))
                sys.exit()
        wait_for(pid)
        """
    )
    assert lines == ["DeadlineError", "destroyed"]


@forks
def test_a_pools_worker_does_not_keep_the_deadline_in_which_it_was_started():
    lines = run(
        """
        import multiprocessing

        def remaining():
            with deadline(None) as request:
                return request.remaining

        with deadline(3600):
            pool = multiprocessing.get_context("fork").Pool(1)
        print(pool.apply(remaining))
        pool.close()
        pool.join()
        """
    )
    assert lines == ["None", "destroyed"]


def test_the_exit_stops_running_and_queued_calls():
    lines = run(
        """
        def begin_late(engine):
            late.set()
            until(lambda: engine.interrupts > 3)
            engine.work()

        late = threading.Event()
        with Handle(Engine(), None) as other:
            submit(other, type, timeout=3600)
        submit(Handle(Engine(), None, owner=handle), begin_late, cancel=Engine.interrupt)
        in_thread(work, handle, timeout=3600)
        until(lambda: engine.working and late.is_set())
        for _ in range(100):
            submit(handle, Engine.work, cancel=Engine.interrupt, timeout=3600)
        """
    )
    assert lines == ["destroyed"]


def test_ctrl_c_stops_an_interruptible_call():
    lines = run(
        """
        from tests.platforms import send_signal
        in_thread(lambda: (engine.until_working(), send_signal(signal.SIGINT)))
        try:
            work(handle, interruptible=True)
        except KeyboardInterrupt:
            until(lambda: handle.leases == 0)
            print(len(engine.working))
        """
    )
    assert lines == ["0", "destroyed"]


INTERRUPTS = """
    import random

    def in_a_deadline():
        with deadline(60), deadline(30):
            pass

    ways = [
        in_a_deadline,
        lambda: call(handle, id, timeout=60, cancel=id),
        lambda: call(handle, id, timeout=60, interruptible=True),
        lambda: submit(handle, id, timeout=60),
    ]
    if sys.argv[1:] == ["control"]:
        lifeguard.Deadline.__exit__ = lifeguard.Deadline.__exit__  # a plain method
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.unraisablehook = id  # an interrupt that lands in a weak reference's callback
    kept = []
    for press in range(1200):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
            for _ in range(200):
                ways[press % len(ways)]()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt as interrupt:
            kept.append(interrupt)
        with deadline(None) as request:
            if request.remaining is not None or request.cancelled:
                print("a deadline is still in force")
                break
    else:
        until(lambda: handle.leases == 0)
        print(len(kept) > 300, outcome(work, handle, timeout=0.02))
"""


@pytest.mark.skipif(not ACCELERATED, reason="in pure Python a lease goes when its traceback does")
def test_ctrl_c_at_any_instant_leaves_no_lease_and_no_deadline_in_force():
    assert run(INTERRUPTS) == ["True DeadlineError", "destroyed"]


def test_control_an_ordinary_exit_method_leaves_a_deadline_in_force():
    assert run(INTERRUPTS, "control")[0] == "a deadline is still in force"


@forks
@pytest.mark.parametrize("target", ["own", "lifeguard.Slot(own)"])
def test_a_signal_handler_may_close_what_its_thread_is_submitting_to(target):
    lines = run(
        f"""
        import random

        def close(*_):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            target.close(cancel=trial % 2)
            os._exit(0)

        for trial in range(60):
            if not (pid := os.fork()):
                own = Handle(1, None, lock=lifeguard.Lock() if trial % 3 else None)
                target = {target}
                signal.signal(signal.SIGALRM, close)
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.005))
                while True:
                    submit(target, id)
            wait_for(pid)
        """
    )
    assert lines == ["destroyed"]


def test_without_threads_each_call_fails_clearly_and_a_close_still_stops_the_queue():
    lines = run(
        """
        from concurrent.futures import ThreadPoolExecutor
        from lifeguard._platform import threads as background

        def refuse(*_):
            raise RuntimeError("can't start new thread")

        executor, release = ThreadPoolExecutor(1), threading.Event()
        executor.submit(release.wait)
        start, background.start_new_thread = background.start_new_thread, refuse
        print(outcome(submit, handle, id), outcome(work, handle, interruptible=True))
        print(outcome(work, handle, timeout=1), outcome(deadline(1).__enter__), handle.leases)
        print(call(handle, type).__name__)
        queued = submit(handle, id, executor=executor)
        handle.cancel()
        print(outcome(queued.result, 0), handle.leases)
        release.set()

        background.start_new_thread = start
        print(outcome(work, handle, timeout=0.02), submit(handle, type).result().__name__)
        """
    )
    assert lines == [
        "RuntimeError RuntimeError",
        "RuntimeError RuntimeError 0",
        "Engine",
        "CallCancelledError 0",
        "DeadlineError Engine",
        "destroyed",
    ]


def test_ctrl_c_as_a_stopped_call_returns_ends_the_repeats_of_its_cancel(monkeypatch):
    def interrupt(stopper):
        monkeypatch.undo()
        stoppers.append(stopper)
        raise KeyboardInterrupt

    stoppers = []
    monkeypatch.setattr(Stopper, "end", interrupt)
    with lifeguard.Handle(1, None) as handle, pytest.raises(KeyboardInterrupt):
        lifeguard.call(handle, lambda _: handle.cancel(), cancel=id)
    assert [stopper.is_wanted() for stopper in stoppers] == [False]
