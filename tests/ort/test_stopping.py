"""Cancelling, deadlines, queued runs and Ctrl-C."""

import contextlib
import math
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import onnxruntime
import pytest
from onnxruntime.capi._pybind_state import Fail

from lifeguard import ACCELERATED, BusyError, CallCancelledError, ClosedError, DeadlineError
from lifeguard.ort._dropin.run_options import OwnOptions
from tests import children
from tests.ort.models import FEED, FOREVER, steps
from tests.ort.runs import until_running
from tests.waiting import LIMIT, in_thread, until


@pytest.fixture
def blocked_executor():
    """An executor whose only thread is busy until the test ends."""
    release = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(release.wait)
        yield executor
        release.set()


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name == "lifeguard"]


def test_cancel_stops_the_current_runs_only(slow):
    runs = [in_thread(slow.run, None, FOREVER), slow.submit(None, FOREVER)]
    until_running(2)
    slow.cancel()
    for run in runs:
        error = run.exception(LIMIT)
        assert (type(error), str(error)) == (CallCancelledError, "the run of 'slow' was cancelled")
    assert slow.run(None, steps(3)) == [3]


def test_cancel_stops_a_run_with_ort_values(slow):
    value = onnxruntime.OrtValue.ortvalue_from_numpy(FOREVER["steps"])
    run = in_thread(slow.run_with_ort_values, None, {"steps": value})
    until_running()
    slow.cancel()
    assert type(run.exception(LIMIT)) is CallCancelledError


def test_cancel_leaves_the_runs_of_a_share_alone(slow):
    with slow.share() as share:
        run = share.submit(None, FOREVER)
        until_running()
        slow.cancel()
        slow.close()
        assert share.run(None, steps(100)) == [100]
        assert not run.done()


@pytest.mark.parametrize("interruptible", [False, True])
def test_a_deadline_stops_its_own_run_only(slow, interruptible):
    bystander = slow.submit(None, FOREVER, timeout=math.inf)
    until_running()
    with pytest.raises(DeadlineError, match="'slow' passed its deadline"):
        slow.run(None, FOREVER, timeout=0.02, interruptible=interruptible)
    assert slow.run(None, steps(100), timeout=LIMIT, interruptible=interruptible) == [100]
    assert not bystander.done()


def test_a_zero_timeout_never_runs(tiny):
    with pytest.raises(DeadlineError):
        tiny.run(None, FEED, timeout=0)
    assert type(tiny.submit(None, FEED, timeout=0).exception(LIMIT)) is DeadlineError


def test_a_near_deadline_overtakes_far_ones_on_the_same_thread(slow):
    far = [slow.submit(None, FOREVER, timeout=3600) for _ in range(3)]
    until_running(3)
    with pytest.raises(DeadlineError):
        slow.run(None, FOREVER, timeout=0.01)
    until(lambda: len(our_threads()) == 3 + 1)  # the runs, and the one timer
    assert not any(run.done() for run in far)


def test_our_threads_end_when_idle_and_come_back(slow):
    for _ in range(2):
        assert slow.submit(None, steps(1), timeout=3600).result(LIMIT) == [1]
        assert type(slow.submit(None, FOREVER, timeout=0.01).exception(LIMIT)) is DeadlineError
        until(lambda: not our_threads())


def test_deadlines_racing_with_the_ends_of_runs_never_stop_another_run(slow):
    def race():
        for attempt in range(200):
            with contextlib.suppress(DeadlineError):
                assert slow.run(None, steps(2), timeout=attempt * 2e-6) == [2]
            assert slow.run(None, steps(1)) == [1]

    for racer in [in_thread(race) for _ in range(3)]:
        racer.result(LIMIT)


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"timeout": -1}, ValueError),
        ({"timeout": math.nan}, ValueError),
        ({"timeout": "1"}, TypeError),
    ],
)
def test_bad_timeouts(tiny, keywords, error):
    for method in tiny.run, tiny.submit:
        with pytest.raises(error, match="timeout"):
            method(None, FEED, **keywords)
    assert tiny.handle.leases == 0


def test_other_bad_arguments(tiny):
    with pytest.raises(TypeError, match="executor"):
        tiny.submit(None, FEED, executor=4)


def test_stopping_a_run_leaves_the_others_that_share_its_options(slow):
    options = onnxruntime.RunOptions()
    bystander = slow.submit(None, FOREVER, options)
    until_running()
    with pytest.raises(DeadlineError):
        slow.run(None, FOREVER, options, timeout=0.02)
    assert not bystander.done() and not options.terminate
    slow.close(timeout=LIMIT)
    assert type(bystander.exception(LIMIT)) is CallCancelledError


def test_a_callers_own_flag_and_entries_reach_the_run(slow):
    options = onnxruntime.RunOptions()
    run = slow.submit(None, FOREVER, options)
    until_running()
    options.terminate = True
    assert type(run.exception(LIMIT)) is Fail
    with pytest.raises(Fail, match="terminate"):
        slow.run(None, steps(1), options)
    options.terminate = False
    assert slow.run(None, steps(1), options) == [1]
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "nowhere:0")
    with pytest.raises(Exception, match="nowhere"):
        slow.run(None, steps(1), options)


def test_run_options_that_cannot_be_copied_are_drained_and_never_set(slow):
    options = OwnOptions()  # as if made before the import
    with pytest.raises(ValueError, match="Import it first"):
        slow.run(None, steps(1), options, timeout=1)
    run = in_thread(slow.run, None, FOREVER, options)
    until_running()
    slow.cancel()
    with pytest.raises(BusyError):
        slow.close(timeout=0.05)
    assert not options.terminate
    options.terminate = True
    assert type(run.exception(LIMIT)) is Fail
    slow.close()
    assert slow.handle.destroyed


def test_cancelling_a_running_future_returns_false_and_stops_it(slow):
    run = slow.submit(None, FOREVER)
    until_running()
    assert run.cancel() is False
    assert type(run.exception(LIMIT)) is CallCancelledError
    assert slow.handle.leases == 0


def test_cancelling_a_queued_future_gives_back_its_lease(tiny, blocked_executor):
    run = tiny.submit(None, FEED, executor=blocked_executor)
    assert tiny.handle.leases == 1
    assert run.cancel() is True
    with pytest.raises(CancelledError):
        run.result()
    assert wait([run], LIMIT).done == {run}
    until(lambda: tiny.handle.leases == 0)


def test_a_deadline_expires_in_the_queue(tiny, blocked_executor):
    run = tiny.submit(None, FEED, timeout=0.01, executor=blocked_executor)
    assert type(run.exception(LIMIT)) is DeadlineError


def test_close_does_not_wait_for_a_busy_executor(tiny, blocked_executor):
    run = tiny.submit(None, FEED, executor=blocked_executor)
    tiny.close(timeout=LIMIT)
    assert type(run.exception(LIMIT)) is CallCancelledError
    with pytest.raises(ClosedError):
        tiny.submit(None, FEED)


def test_an_executor_that_shuts_down_leaves_no_lease(tiny, blocked_executor):
    run = tiny.submit(None, FEED, executor=blocked_executor)
    blocked_executor.shutdown(wait=False, cancel_futures=True)
    assert type(run.exception(LIMIT)) is CallCancelledError
    with pytest.raises(RuntimeError, match="after shutdown"):
        tiny.submit(None, FEED, executor=blocked_executor)
    until(lambda: tiny.handle.leases == 0)


def test_close_without_cancel_finishes_the_queue(slow):
    feed, runs = {}, []
    for count in range(50):
        feed.update(steps(count))
        runs.append(slow.submit(None, feed))
    slow.close(cancel=False)
    assert [run.result(LIMIT) for run in runs] == [[count] for count in range(50)]


def test_ctrl_c_stops_an_interruptible_run():
    lines = children.run_clean(
        """
        import signal
        from lifeguard.ort import InferenceSession
        from tests.ort import models, runs
        from tests.platforms import send_signal
        from tests.waiting import in_thread

        def press():
            runs.until_running()
            send_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        session = InferenceSession(models.slow(), runs.with_threads(2))
        for _ in range(10):
            try:
                in_thread(press)
                session.run(None, models.FOREVER, interruptible=True)
            except KeyboardInterrupt:
                print(runs.native_runs(), *session.run(None, models.steps(3)))
        """
    )
    assert lines == ["0 3.0"] * 10


@pytest.mark.skipif(not ACCELERATED, reason="in pure Python a lease goes when its traceback does")
@pytest.mark.parametrize("presses", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_ctrl_c_at_any_instant_leaves_no_lease_and_stops_no_later_run(tiny_path, presses):
    lines = children.run_clean(
        """
        import random, signal, sys
        import numpy as np
        from lifeguard.ort import InferenceSession
        from tests.waiting import until

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        session = InferenceSession(sys.argv[1])
        feed = {"x": np.ones((1, 4), "f")}
        ways = [{}, {"timeout": 60}, {"interruptible": True, "timeout": 60}]
        kept = []
        for press in range(int(sys.argv[2])):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-4))
                for _ in range(100):
                    session.run(None, feed, **ways[press % 3])
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt as interrupt:
                kept.append(interrupt)
            assert session.run(None, feed)[0].sum() == 8
        until(lambda: session.handle.leases == 0)
        session.close()
        print(len(kept) > 100, session.handle.destroyed)
        """,
        tiny_path,
        presses,
        timeout=200,
    )
    assert lines == ["True True"]


def test_done_callbacks_may_close_the_session(slow):
    futures = [slow.submit(None, FOREVER) for _ in range(100)]
    for future in futures:
        future.add_done_callback(lambda _: slow.close())
    slow.close(timeout=LIMIT)
    assert not wait(futures, LIMIT).not_done
