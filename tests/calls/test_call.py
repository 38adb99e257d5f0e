"""What `call`, `submit` and `acall` have in common."""

import contextlib
import contextvars
import gc
import math
import threading
import time
import weakref
from functools import partial
from types import SimpleNamespace

import pytest

import lifeguard
from lifeguard import CallCancelledError, ClosedError, DeadlineError, Handle, Lock, Slot
from lifeguard._platform.timer import timer
from tests import children
from tests.calls.engine import WAYS, Engine, Interrupted, never_called
from tests.waiting import LIMIT, in_thread, until


@pytest.fixture(params=WAYS)
def call(request):
    return WAYS[request.param]


def test_the_function_gets_the_value_under_a_lease(call, handle, engine):
    assert call(handle, lambda value: (value, handle.leases > 0)) == (engine, True)
    assert handle.leases == 0


def test_every_kind_of_target(call):
    with Slot(version := Handle("value", None)) as slot, slot.lease() as _:
        lease = version.lease()
        for target in version, SimpleNamespace(handle=version), slot, lease:
            assert call(target, str.upper) == "VALUE"
        lease.release()
        with pytest.raises(ClosedError):
            call(lease, never_called)


def test_an_error_passes_unchanged(call, handle):
    with pytest.raises(ZeroDivisionError):
        call(handle, lambda _: 1 / 0, timeout=LIMIT, cancel=Engine.interrupt)
    assert handle.leases == 0


def test_a_closed_target_is_refused(call, handle):
    handle.close()
    with pytest.raises(ClosedError, match="engine"):
        call(handle, never_called, timeout=3600)


def test_the_function_sees_the_callers_context(call, handle):
    variable = contextvars.ContextVar("variable")
    variable.set("mine")
    assert call(handle, lambda _: variable.get()) == "mine"


def test_a_timeout_stops_the_call(call, handle):
    with pytest.raises(DeadlineError, match=r"^the run of 'engine' passed its deadline$"):
        call(handle, Engine.work, timeout=0.02, cancel=Engine.interrupt)
    until(lambda: handle.leases == 0)  # a task does not wait for that


def test_a_zero_timeout_never_starts(call, handle):
    with pytest.raises(DeadlineError, match="'engine'"):
        call(handle, never_called, timeout=0)
    assert handle.leases == 0


@pytest.mark.parametrize("stop", [Handle.cancel, Handle.close])
def test_a_cancel_or_a_close_stops_the_call(call, engine, stop):
    with Handle(engine, None, name="engine") as handle:
        running = in_thread(call, handle, Engine.work, cancel=Engine.interrupt)
        engine.until_working()
        stop(handle)
        error = running.exception(LIMIT)
    assert (type(error), type(error.__cause__)) == (CallCancelledError, Interrupted)


def test_cancel_is_repeated_until_the_function_returns(call, handle):
    def begin_late(engine):
        handle.cancel()
        until(lambda: engine.interrupts >= 3)  # all lost
        engine.work()

    with pytest.raises(CallCancelledError):
        call(handle, begin_late, cancel=Engine.interrupt)


def test_the_call_does_not_end_during_a_cancel(call, handle):
    attempts, returning, finish = [], threading.Event(), threading.Event()

    def cancel(_):
        attempts.append(None)
        if len(attempts) == 2:  # a repeat, which the lease's own release would not wait for
            returning.set()
            assert finish.wait(LIMIT)

    def function(_):
        handle.cancel()
        assert returning.wait(LIMIT)
        return "kept"

    running = in_thread(call, handle, function, cancel=cancel)
    assert returning.wait(LIMIT)
    with pytest.raises(TimeoutError):
        running.result(0.05)
    finish.set()
    assert running.result(LIMIT) == "kept"
    assert handle.leases == 0


def test_a_timeout_that_races_the_return_never_cancels_afterwards(handle):
    in_call, late = set(), []

    def cancel(turn, _):
        time.sleep(1e-4)
        if turn not in in_call:
            late.append(turn)

    def race(first):
        for turn in range(first, first + 150):
            in_call.add(turn)
            with contextlib.suppress(DeadlineError):
                options = {"timeout": turn % 15 * 1e-4, "cancel": partial(cancel, turn)}
                lifeguard.call(handle, lambda _: time.sleep(1e-3), **options)
            in_call.discard(turn)

    for racer in [in_thread(race, first) for first in (0, 1000)]:
        racer.result(LIMIT)
    assert late == []


def test_cancel_needs_no_lock_and_may_use_what_is_closing(call, engine):
    lock, seen = Lock(), []

    def cancel(engine):
        with library.lease():
            seen.append(library.closed)
        if len(seen) > 2:
            engine.interrupt()

    library = Handle("library", None, lock=lock)
    handle = Handle(engine, None, owner=library, lock=lock)
    running = in_thread(call, handle, Engine.work, cancel=cancel)
    engine.until_working()
    library.close(timeout=LIMIT)
    assert type(running.exception(LIMIT)) is CallCancelledError
    assert seen[:3] == [True] * 3


def test_a_cancel_that_raises_is_reported_and_leaves_no_lease(call, handle, caplog):
    attempts = []

    def cancel(_):
        attempts.append(None)
        raise OSError("no such query")

    def function(_):
        handle.cancel()
        until(lambda: len(attempts) >= 3)

    with pytest.raises(CallCancelledError, match=r"'engine'.*cancel function.*no such query"):
        call(handle, function, cancel=cancel)
    assert handle.leases == 0
    assert [record.message for record in caplog.records] == [
        "cancel= failed to stop the run of 'engine'"
    ]


def test_a_stop_reaches_the_calls_inside_a_call(call, handle, engine):
    def pipeline(_):
        try:
            lifeguard.call(handle, Engine.work, cancel=Engine.interrupt)
        except Exception as error:
            raise RuntimeError("another package's own error") from error

    with Handle("pipeline", None, name="pipeline") as outer:
        with pytest.raises(DeadlineError, match="'pipeline'"):
            call(outer, pipeline, timeout=0.02)
        until(lambda: outer.leases == 0)  # a task does not wait for that
        running = in_thread(call, outer, pipeline)
        engine.until_working()
        outer.cancel()
        assert type(running.exception(LIMIT)) is CallCancelledError


def test_without_cancel_a_stopped_calls_own_error_is_kept(call, handle):
    with pytest.raises(KeyError):
        call(handle, lambda _: handle.cancel() or {}["key"])


async def coroutine(value):
    pass


def generator(value):
    yield


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"timeout": -1}, ValueError, "timeout must be zero or more"),
        ({"timeout": math.nan}, ValueError, "timeout must be zero or more"),
        ({"timeout": "1"}, TypeError, "timeout must be a number"),
        ({"cancel": 1}, TypeError, "cancel must be callable"),
        ({"cancel": coroutine}, TypeError, "cancel cannot be a generator or async"),
        ({"function": None}, TypeError, "function must be callable"),
        ({"function": generator}, TypeError, "function cannot be a generator or async"),
        ({"function": partial(coroutine)}, TypeError, "function cannot be a generator or async"),
        ({"target": 1}, TypeError, "target must be a handle"),
        ({"executor": 4}, TypeError, "executor must be"),
    ],
)
def test_bad_arguments(call, handle, arguments, error, message):
    with pytest.raises(error, match=message):
        call(**{"target": handle, "function": never_called} | arguments)
    assert handle.leases == 0


@pytest.mark.parametrize("fails", [False, True])
def test_a_finished_call_keeps_nothing_and_makes_no_cycle(call, handle, fails):
    class Work:
        def __call__(self, _):
            contexts.append(contextvars.copy_context())
            if fails:
                raise Interrupted
            return self

    contexts, work = [], Work()
    alive = weakref.ref(work)
    # A Future, and a loop's main task, have cycles of their own.
    collect = int if call in (WAYS["call"], WAYS["interruptible"]) else gc.collect
    with contextlib.suppress(Interrupted):
        call(handle, work, timeout=3600, cancel=work)
    del work
    until(lambda: [collect(), alive()][1] is None)


def test_a_bool_is_no_timeout(call, handle):
    with pytest.raises(TypeError, match="timeout"):
        call(handle, never_called, timeout=False)


def test_a_timeout_holds_in_a_destructor(engine):
    def work_after_a_lost_interrupt(engine):
        began.append(True)
        until(lambda: engine.interrupts)
        engine.work()

    def destroy(_):
        while not began:  # on a busy machine, the time may be up before the function begins
            with pytest.raises(DeadlineError) as caught:
                lifeguard.call(
                    owner, work_after_a_lost_interrupt, timeout=0.02, cancel=Engine.interrupt
                )
        assert isinstance(caught.value.__cause__, Interrupted)

    began, owner = [], Handle(engine, None, lock=Lock())
    child = Handle("child", destroy, owner=owner)
    owner.close()
    assert began and child.destroyed and owner.destroyed


def test_another_canceller_cannot_deadlock_with_the_repeats():
    lines = children.run_clean(
        """
        import sys, threading, time
        import lifeguard

        def function(_):
            attempts.clear()
            canceller = threading.Thread(target=keep_cancelling)
            canceller.start()
            while len(attempts) < 4:
                time.sleep(0.001)
            cancellers.append(canceller)

        def keep_cancelling():
            while len(attempts) < 4:
                handle.cancel()

        sys.setswitchinterval(1e-6)
        handle, attempts, cancellers = lifeguard.Handle(1, None), [], []
        for _ in range(100):
            lifeguard.call(handle, function, cancel=attempts.append)
            cancellers.pop().join()
        print(handle.leases)
        """
    )
    assert lines == ["0"]


def test_a_cancel_that_exits_on_the_timer_is_logged_once_and_fails_the_call(handle, caplog):
    attempts = []

    def cancel(_):
        attempts.append(None)
        raise SystemExit("no such query")

    def function(_):
        timer.at_once(handle.cancel)
        until(lambda: len(attempts) >= 3)

    with pytest.raises(CallCancelledError, match="no such query"):
        lifeguard.call(handle, function, cancel=cancel)
    until(lambda: caplog.records)
    assert [record.message for record in caplog.records] == ["work in the background failed"]
