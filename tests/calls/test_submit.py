"""Futures, queues and executors."""

import contextlib
import sys
import threading
from concurrent.futures import (
    CancelledError,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from multiprocessing import get_context

import pytest

from lifeguard import (
    CallCancelledError,
    DeadlineError,
    Handle,
    Slot,
    ThreadPool,
    call,
    deadline,
    submit,
)
from lifeguard._calls.job import PER_RESOURCE
from tests.calls.engine import Engine, never_called
from tests.waiting import LIMIT, until


def test_cancelling_a_running_future_returns_false_and_stops_it(handle, engine):
    future = submit(handle, Engine.work, cancel=Engine.interrupt)
    engine.until_working()
    assert future.running()
    assert future.cancel() is False
    assert type(future.exception(LIMIT)) is CallCancelledError
    assert handle.leases == 0


def test_cancelling_a_queued_future_gives_back_its_lease(handle, blocked_executor):
    future = submit(handle, never_called, executor=blocked_executor)
    assert future.cancel() is True
    assert wait([future], LIMIT).done == {future}
    assert handle.leases == 0
    with pytest.raises(CancelledError):
        future.result()


def test_a_call_that_expires_in_the_queue_never_starts(handle, engine, blocked_executor):
    began = []
    own = submit(handle, began.append, timeout=0.01, cancel=began.append, executor=blocked_executor)
    with deadline(0.2):
        requests = submit(handle, began.append, executor=blocked_executor)
        assert [type(each.exception(LIMIT)) for each in (own, requests)] == [DeadlineError] * 2
    blocked_executor.release.set()
    blocked_executor.shutdown()
    assert (began, handle.leases) == ([], 0)


def test_close_does_not_wait_for_a_busy_executor(handle, blocked_executor):
    future = submit(handle, never_called, executor=blocked_executor)
    handle.close(timeout=LIMIT)
    assert type(future.exception(LIMIT)) is CallCancelledError


def test_a_close_starts_none_of_the_queue(handle, engine):
    def work(engine):
        began.append(None)
        engine.work()

    began = []
    futures = [submit(handle, work, cancel=Engine.interrupt) for _ in range(500)]
    engine.until_working(PER_RESOURCE)
    handle.close(timeout=LIMIT)
    assert {type(future.exception(LIMIT)) for future in futures} == {CallCancelledError}
    assert len(began) == PER_RESOURCE


def test_close_without_cancel_finishes_the_queue(handle):
    futures = [submit(handle, lambda _, turn=turn: turn) for turn in range(100)]
    handle.close(cancel=False)
    assert [future.result(LIMIT) for future in futures] == list(range(100))


@pytest.mark.parametrize("through", ["handle", "slot", "shares", "leases"])
def test_a_busy_resource_takes_only_its_own_threads(handle, engine, through):
    slot = Slot(handle)
    target = {
        "handle": lambda: handle,
        "slot": lambda: slot,
        "shares": lambda: handle.share(owner=handle),
        "leases": handle.lease,
    }[through]
    targets = [target() for _ in range(10 * PER_RESOURCE)]
    busy = [submit(each, Engine.work, cancel=Engine.interrupt) for each in targets]
    engine.until_working(PER_RESOURCE)
    with Handle(engine, None) as other:  # an equal value, and another resource
        assert submit(other, lambda engine: len(engine.working)).result(LIMIT) == PER_RESOURCE
    assert call(handle, lambda _: "not queued", interruptible=True) == "not queued"
    assert sum(future.running() for future in busy) == PER_RESOURCE
    for future in reversed(busy):
        future.cancel()
    if through == "leases":
        for lease in targets:
            lease.release()
    handle.close(timeout=LIMIT)


def test_a_slow_cancel_delays_no_other_deadline(handle):
    stuck, release = threading.Event(), threading.Event()

    def slow_cancel(_):
        stuck.set()
        assert release.wait(LIMIT)

    def wait_for_release(_):
        assert release.wait(LIMIT)

    with Handle(1, None) as other:
        submit(other, wait_for_release, timeout=0.3, cancel=slow_cancel)
        assert stuck.wait(LIMIT)
        with pytest.raises(DeadlineError):
            call(handle, Engine.work, timeout=0.01, cancel=Engine.interrupt)
        release.set()


def test_done_callbacks_may_close_the_resource(handle):
    futures = [submit(handle, Engine.work, cancel=Engine.interrupt) for _ in range(200)]
    for future in futures:
        future.add_done_callback(lambda _: handle.close())
    handle.close(timeout=LIMIT)
    assert not wait(futures, LIMIT).not_done


def test_a_done_callback_is_not_under_the_stopped_call(handle, engine):
    again = Future()
    future = submit(handle, Engine.work, cancel=Engine.interrupt)
    future.add_done_callback(lambda _: again.set_result(call(handle, type)))
    engine.until_working()
    future.cancel()
    assert again.result(LIMIT) is Engine


def test_work_that_submits_its_successor_builds_no_chain(handle):
    depths = Future()

    def step(_, left=500):
        if left:
            submit(handle, lambda value: step(value, left - 1), timeout=3600)
            return
        with deadline(None) as request:
            depth = 0
            while request := request._parent:
                depth += 1
        depths.set_result(depth)

    step(None)
    assert depths.result(LIMIT) < 100


class Inline(Executor):
    def submit(self, fn, /, *args, **kwargs):
        future = Future()
        future.set_result(fn(*args, **kwargs))
        return future


@pytest.mark.parametrize("make", [lambda: ThreadPoolExecutor(1), lambda: ThreadPool(1), Inline])
def test_any_executor_runs_the_call_and_keeps_its_timeout(handle, make):
    with make() as executor:
        there = executor.submit(threading.get_ident).result()
        assert submit(handle, lambda _: threading.get_ident(), executor=executor).result() == there
        assert call(handle, lambda _: threading.get_ident(), executor=executor) == there
        with pytest.raises(DeadlineError):
            call(handle, Engine.work, timeout=0.02, cancel=Engine.interrupt, executor=executor)
    assert handle.leases == 0


def test_an_executor_that_shuts_down_leaves_no_lease(handle, blocked_executor):
    future = submit(handle, never_called, executor=blocked_executor)
    blocked_executor.shutdown(wait=False, cancel_futures=True)
    assert type(future.exception(LIMIT)) is CallCancelledError
    with pytest.raises(RuntimeError, match="after shutdown"):
        submit(handle, never_called, executor=blocked_executor)
    assert handle.leases == 0


def test_a_process_pool_says_why_it_cannot_make_a_call(handle):
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as executor,
        pytest.raises(TypeError, match="cannot be sent to another process"),
    ):
        submit(handle, never_called, executor=executor).result(LIMIT)
    until(lambda: handle.leases == 0)


def test_a_call_that_fails_before_its_own_hook_has_run_counts_as_cancelled(handle):
    def work(_):
        began.set()
        assert interrupted.wait(LIMIT)
        raise OSError("interrupted")

    def interrupt_everything():
        interrupted.set()
        errors.append(future.exception(LIMIT))

    began, interrupted, errors = threading.Event(), threading.Event(), []
    future = submit(handle, work, cancel=id)
    assert began.wait(LIMIT)
    with handle.lease(on_cancel=interrupt_everything):  # the newest, so its hook runs first
        handle.cancel()
    assert [type(error) for error in errors] == [CallCancelledError]


@pytest.mark.parametrize("control", [False, True], ids=["ours", "control"])
def test_ctrl_c_cannot_leave_a_future_locked(handle, control):
    """The standard Future takes its lock in Python code, which an interrupt can leave."""

    def interrupt(frame, event, _):
        if event == "c_return" and frame.f_code.co_name == "__enter__":
            raise KeyboardInterrupt

    future = Future() if control else submit(handle, id)
    sys.setprofile(interrupt)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            future.done()
    finally:
        sys.setprofile(None)
    assert future._condition._is_owned() == control
