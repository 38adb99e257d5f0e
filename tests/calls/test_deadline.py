"""A deadline over a whole request."""

import contextlib
import contextvars
import copy
import gc
import math
import time
import tracemalloc
import weakref
from fractions import Fraction

import pytest

import lifeguard
from lifeguard import CallCancelledError, Deadline, DeadlineError, Handle, call, deadline, submit
from lifeguard._platform.stdlib import has_gil
from tests import children
from tests.calls.engine import (
    WAYS,
    Engine,
    in_this_context,
    never_called,
    work_under_a_lease,
)
from tests.waiting import LIMIT, in_thread, until


def current():
    """The seconds left for this context, or the class of the error that stops it."""
    with deadline(None) as request:
        try:
            request.check()
        except CallCancelledError as error:
            return type(error)
        return request.remaining


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_it_stops_the_call_in_flight_and_refuses_later_ones(handle, way):
    with deadline(0.05) as request:
        with pytest.raises(DeadlineError):
            way(handle, Engine.work, cancel=Engine.interrupt, timeout=3600)
        with pytest.raises(DeadlineError):
            way(handle, never_called)
        assert (request.cancelled, request.remaining) == (True, 0)
    assert way(handle, type) is Engine
    until(lambda: handle.leases == 0)  # a task does not wait for that


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_another_thread_may_cancel_it(handle, engine, way):
    with deadline(None) as request:
        in_thread(lambda: (engine.until_working(), request.cancel()))
        for function in Engine.work, never_called:
            with pytest.raises(CallCancelledError) as caught:
                way(handle, function, cancel=Engine.interrupt)
            assert caught.type is CallCancelledError


def test_it_covers_a_lease_with_on_cancel(handle, engine):
    with deadline(None) as request:
        running = in_this_context(work_under_a_lease, handle)
        engine.until_working()
        request.cancel()
        assert running.result(LIMIT) == "stopped"
        with pytest.raises(CallCancelledError, match="'engine'"):
            handle.lease(on_cancel=never_called)
    assert handle.leases == 0


def test_other_requests_on_the_resource_are_not_disturbed(handle, engine):
    with deadline(3600) as other:
        bystander = in_this_context(work_under_a_lease, handle)
        engine.until_working()
        with deadline(0.2):
            assert work_under_a_lease(handle) == "stopped"
        assert not bystander.done()
        other.cancel()
    assert bystander.result(LIMIT) == "stopped"


def test_clean_up_ignores_it(handle):
    done = []

    def destroy(_):
        with handle.lease(on_cancel=never_called):
            done.append(call(handle, type))

    with deadline(0):
        with handle.lease() as engine:
            done.append(type(engine))
        Handle(1, destroy).close()
    assert done == [Engine, Engine]


def test_nested_the_earliest_wins():
    with deadline(100) as outer:
        with deadline(3600) as later, deadline(10) as sooner:
            assert 0 < sooner.remaining <= 10 < later.remaining <= 100
            sooner.cancel()
            assert (current(), later.cancelled) == (CallCancelledError, False)
        assert 10 < current() <= 100
        with deadline(3600) as inner:
            outer.cancel()
            assert inner.cancelled
    assert current() is None


def test_the_first_reason_stands():
    with deadline(0) as request:
        request.cancel()
        assert current() is DeadlineError
    request = deadline(0)
    request.cancel()
    with request:
        assert current() is CallCancelledError


def test_the_clock_starts_on_entering_and_only_once():
    request = deadline(Fraction(1, 1000))
    time.sleep(0.002)
    assert not request.cancelled
    assert request.remaining == pytest.approx(0.001, abs=0.001)
    with request:
        with pytest.raises(RuntimeError, match="only once"), request:
            pass
        until(lambda: request.cancelled)
        with pytest.raises(DeadlineError, match="the request passed its deadline"):
            request.check()
    assert current() is None


def test_leaving_normally_ends_it_but_not_the_one_around_it(handle, engine):
    with deadline(3600) as outer:
        with deadline(100) as inner:
            future = submit(handle, Engine.work, cancel=Engine.interrupt)
            left_behind = contextvars.copy_context()
        inner.cancel()
        engine.until_working()
        assert (inner.cancelled, engine.interrupts) == (False, 0)
        assert left_behind.run(current) > 100
        outer.cancel()
        assert type(future.exception(LIMIT)) is CallCancelledError
        assert left_behind.run(current) is CallCancelledError


def test_leaving_by_an_exception_cancels_it(handle, engine):
    with pytest.raises(KeyError), deadline(None):
        running = in_this_context(call, handle, Engine.work, cancel=Engine.interrupt)
        engine.until_working()
        raise KeyError
    assert type(running.exception(LIMIT)) is CallCancelledError
    assert current() is None


def test_it_follows_into_submitted_work(handle):
    with deadline(100):
        assert 10 < submit(handle, lambda _: current()).result(LIMIT) <= 100
        assert submit(handle, lambda _: current(), timeout=50).result(LIMIT) <= 50


def test_it_works_in_an_exit_stack_and_survives_inspection():
    request = deadline(100)
    assert hasattr(request, "__exit__")
    with contextlib.ExitStack() as stack:
        assert isinstance(stack.enter_context(request), Deadline)
        assert hasattr(request, "__exit__")
        assert repr(request).startswith("<Deadline in ")
        assert current() <= 100
    assert (current(), request.cancelled) == (None, False)
    with pytest.raises(TypeError, match="remaining"):
        copy.copy(request)


def test_a_generator_that_leaves_out_of_turn_restores_no_old_deadline():
    def stream():
        with deadline(3600):
            yield

    with deadline(0):
        next(suspended := stream())
    assert current() is None
    suspended.close()
    assert current() is None


@pytest.mark.parametrize(
    ("seconds", "error"),
    [(-1, ValueError), (-1e-9, ValueError), (math.nan, ValueError), ("1", TypeError)],
)
def test_bad_times(seconds, error):
    with pytest.raises(error, match="timeout must be"):
        deadline(seconds)


@pytest.mark.parametrize("seconds", [1e18, 1e308, math.inf])
def test_a_huge_time_does_not_break_the_timer(handle, seconds):
    with deadline(seconds), pytest.raises(DeadlineError):
        call(handle, Engine.work, timeout=0.25, cancel=Engine.interrupt)


def bytes_held():
    """What tracemalloc has seen lifeguard and this file allocate, and not free."""
    if not has_gil():  # a shared dictionary's old tables are freed in batches, or by a pass
        gc.collect()
    ours = [tracemalloc.Filter(True, each) for each in (f"{lifeguard.__path__[0]}*", __file__)]
    return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ours).traces)


def test_what_has_ended_holds_no_memory(handle):
    def churn():
        for _ in range(3000):
            with deadline(3600), handle.lease(on_cancel=never_called):
                call(handle, type, timeout=3600)

    with deadline(3600):
        churn()
        tracemalloc.start()
        try:
            churn()
            until(lambda: bytes_held() < 30_000)
        finally:
            tracemalloc.stop()


def test_deadlines_that_the_timer_has_seen_go_when_they_end():
    def wait_in_deadlines():
        with contextlib.ExitStack() as stack:
            for _ in range(2000):
                context = contextvars.Context()
                request = context.run(deadline(3600).__enter__)
                stack.callback(context.run, request.__exit__, None, None, None)
            with deadline(0.15):
                work_under_a_lease(handle)  # the timer has looked by the time this returns

    with Handle(Engine(), None) as handle, deadline(1800):
        with deadline(0.15):  # so that what the timer's thread allocates to start is not traced
            work_under_a_lease(handle)
        tracemalloc.start()
        try:
            in_thread(wait_in_deadlines).result(LIMIT)
            gc.collect()  # which empties the interpreter's free lists
            until(lambda: bytes_held() < 150_000)
            assert tracemalloc.get_traced_memory()[1] > 1_000_000
        finally:
            tracemalloc.stop()


def test_with_nothing_due_our_threads_never_wake():
    lines = children.run_clean(
        """
        import threading, time
        import lifeguard
        from tests.waiting import until

        def switches(thread):
            with open(f"/proc/self/task/{thread.native_id}/status") as status:
                return [line for line in status if "ctxt_switches" in line]

        def stays_asleep(thread):
            before = switches(thread)
            time.sleep(0.5)
            return switches(thread) == before

        def ours():
            return [each for each in threading.enumerate() if each.name.startswith("lifeguard")]

        with lifeguard.Handle(1, None) as handle, lifeguard.deadline(3600):
            for future in [lifeguard.submit(handle, abs, timeout=600) for _ in range(1000)]:
                future.result()
            until(lambda: len(ours()) == 1 and stays_asleep(*ours()))
            print(*[each.name for each in ours()])
        until(lambda: not ours())
        """
    )
    assert lines == ["lifeguard"]


def test_a_lease_that_outlives_an_inner_block_is_still_covered(handle):
    with deadline(None) as request:
        with deadline(60):
            from_a_block = handle.lease(on_cancel=bool)
        from_a_call = call(handle, lambda _: handle.lease(on_cancel=bool))
        with from_a_block, from_a_call:
            request.cancel()
            assert from_a_block.cancelled and from_a_call.cancelled


def test_a_refused_submit_keeps_nothing(handle):
    function = Engine().work
    engine = weakref.ref(function.__self__)
    gc.disable()
    try:
        with deadline(0), contextlib.suppress(DeadlineError):
            submit(handle, function)
        del function
        assert engine() is None
    finally:
        gc.enable()
