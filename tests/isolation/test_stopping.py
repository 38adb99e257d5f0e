"""Deadlines, cancels, Ctrl-C and closes."""

import signal
import threading
from concurrent.futures import Future

import pytest

import lifeguard
from tests import platforms
from tests.isolation.engine import Engine, hold_the_gil
from tests.isolation.processes import descendants, is_gone, until_in_line
from tests.waiting import LIMIT, in_thread, until


def under_a_deadline(function, *args):
    """Returns the deadline, and a Future of the call."""
    request = Future()

    def call():
        with lifeguard.deadline(None) as deadline:
            request.set_result(deadline)
            return function(*args)

    outcome = in_thread(call)
    return request.result(LIMIT), outcome


def test_a_call_that_can_be_stopped_is_and_its_worker_lives_on(shared, begun):
    pid = shared.pid
    request, outcome = under_a_deadline(shared.work, begun)
    until(begun.exists)
    request.cancel()
    with pytest.raises(lifeguard.CallCancelledError, match=r"work\(\) on 'engine' was cancelled"):
        outcome.result(LIMIT)
    assert (shared.events[-1], shared.pid) == ("stopped", pid)


def test_the_caller_goes_before_the_call_ends_and_the_late_answer_goes_to_nobody(shared, begun, go):
    outcome = in_thread(shared.pause, begun, go)
    until(begun.exists)
    shared.handle.cancel()
    assert isinstance(outcome.exception(LIMIT), lifeguard.CallCancelledError)
    later = in_thread(shared.echo, "mine")
    until_in_line(shared, 1)
    go.touch()
    assert later.result(LIMIT) == "mine"


def test_a_call_whose_deadline_passes_in_the_line_never_runs(shared, begun, go):
    first = in_thread(shared.pause, begun, go)
    until(begun.exists)
    with pytest.raises(lifeguard.DeadlineError), lifeguard.deadline(0.01):
        shared.note("too late")
    with pytest.raises(lifeguard.DeadlineError), lifeguard.deadline(0):
        shared.note("too late")
    go.touch()
    assert first.result(LIMIT) == "late" and "too late" not in shared.events


def test_callers_are_served_in_order_of_arrival(shared, begun, go):
    calls = [in_thread(shared.pause, begun, go)]
    until(begun.exists)
    for i in range(6):
        calls.append(in_thread(shared.note, f"caller {i}"))
        until_in_line(shared, i + 1)
    go.touch()
    for call in calls:
        call.result(LIMIT)
    assert shared.events[-6:] == [f"caller {i}" for i in range(6)]


def test_ctrl_c_lets_the_caller_go_and_stops_the_call(shared, begun):
    def interrupt():
        until(begun.exists)
        platforms.send_signal(signal.SIGINT)

    sender = in_thread(interrupt)
    with pytest.raises(KeyboardInterrupt):
        shared.work(begun)
    sender.result(LIMIT)
    assert shared.events[-1] == "stopped"


def test_a_stuck_call_is_killed_and_the_handle_then_says_why(begun):
    with lifeguard.isolate(Engine, grace=0.01) as engine:
        pid = engine.pid
        with pytest.raises(lifeguard.DeadlineError, match=r"stick\(\)"), lifeguard.deadline(0.2):
            engine.stick(begun)
        why = r"stick\(\) had not stopped after 0.01 s of grace.*restart=True"
        with pytest.raises(lifeguard.ClosedError, match=why):
            engine.echo()
        assert engine.closed and is_gone(pid)
        with pytest.raises(lifeguard.ClosedError, match=why):
            engine.handle.lease()


def test_a_kill_hits_only_its_cause(tmp_path, begun, go):
    with lifeguard.isolate(Engine, workers=2, restart=True, grace=0) as engine:
        bystander = in_thread(engine.pause, begun, go)
        until(begun.exists)
        stuck = lifeguard.submit(engine, lambda engine: engine.stick(tmp_path / "stuck"))
        until((tmp_path / "stuck").exists)
        stuck.cancel()
        assert engine.echo(1) == 1 and lifeguard.usage(engine).restarts == 1
        go.touch()
        assert bystander.result(LIMIT) == "late"


def test_a_close_lets_callers_go_and_returns_when_the_stuck_worker_is_gone(begun):
    engine = lifeguard.isolate(Engine, restart=True, grace=0.01)
    pid, stuck = engine.pid, in_thread(engine.stick, begun)
    until(begun.exists)
    waiting = in_thread(engine.echo)
    until_in_line(engine, 1)
    engine.close()
    assert is_gone(pid) and engine.handle.destroyed and lifeguard.usage(engine).pids == ()
    for call in stuck, waiting:
        assert isinstance(call.exception(LIMIT), lifeguard.CallCancelledError)


def test_the_last_caller_out_does_not_wait_for_the_worker_to_end(begun, go):
    engine = lifeguard.isolate(Engine, grace=LIMIT)
    call = in_thread(engine.pause, begun, go)
    until(begun.exists)
    engine.close(wait=False)
    assert isinstance(call.exception(LIMIT), lifeguard.CallCancelledError)
    assert not engine.handle.destroyed
    go.touch()
    engine.close()


@pytest.mark.parametrize("way", ["deadline", "owner"])
def test_a_factory_that_hangs_can_be_stopped(begun, way):
    before = descendants()
    with lifeguard.Scope() as owner:
        factory = lambda: begun.touch() or hold_the_gil()  # noqa: E731
        request, outcome = under_a_deadline(lambda: lifeguard.isolate(factory, owner=owner))
        until(begun.exists)
        request.cancel() if way == "deadline" else owner.close()
        assert isinstance(outcome.exception(LIMIT), lifeguard.CallCancelledError)
    assert descendants() == before


def test_a_caller_with_a_lease_of_its_own_is_stopped_by_a_close_too(begun):
    engine = lifeguard.isolate(Engine, grace=LIMIT)
    share, go_on = engine.handle.share(), threading.Event()

    def call():
        with share.lease() as value:
            assert go_on.wait(LIMIT)
            return value.work(begun)

    outcome = in_thread(call)
    engine.close()
    go_on.set()
    until(begun.exists)
    share.close()
    assert isinstance(outcome.exception(LIMIT), lifeguard.CallCancelledError)
