import asyncio
import contextvars
import gc

import pytest

import lifeguard
from lifeguard._isolation import call
from tests.isolation.engine import Engine, crash, hold_the_gil
from tests.isolation.processes import is_gone, until_in_line
from tests.waiting import LIMIT, in_thread


def test_a_generator_is_stepped_as_it_is_read_and_keeps_its_worker(shared):
    shared.note("start")
    stream = shared.count(3)
    assert shared.events[-1] == "start"
    assert next(stream) == 0
    other = in_thread(lambda: shared.events)
    until_in_line(shared, 1)
    assert next(stream) == 1
    stream.close()
    assert other.result(LIMIT)[-4:] == ["start", 0, 1, "finally"]
    assert list(stream) == []


def test_send_throw_and_the_return_value_are_those_of_a_generator(shared):
    def talk():
        heard = yield "first"
        try:
            yield heard
        except KeyError:
            yield "caught"
        return "result"

    stream = shared.do(talk)
    assert [next(stream), stream.send(5), stream.throw(KeyError())] == ["first", 5, "caught"]
    with pytest.raises(StopIteration, match="result"):
        next(stream)


@pytest.mark.parametrize("method", ["count", "acount"])
def test_dropping_a_stream_closes_the_generator_and_frees_the_worker(shared, method):
    shared.note("start")
    gc.disable()
    try:
        assert next(getattr(shared, method)(3)) == 0
        assert shared.events[-1] == "finally" and shared.handle.leases == 0
    finally:
        gc.enable()


def test_an_error_or_an_item_that_cannot_cross_ends_the_stream_alone(shared):
    stream = shared.do(lambda: (1 // n for n in (1, 0)))
    assert next(stream) == 1
    with pytest.raises(ZeroDivisionError):
        next(stream)
    with pytest.raises(TypeError, match="cannot leave the worker"):
        next(shared.do(lambda: (memoryview(b"") for _ in "a")))
    assert list(shared.count(2)) == [0, 1]


def test_a_deadline_frees_the_worker_of_a_stalled_reader_who_is_then_told(shared):
    with lifeguard.deadline(None) as request:
        stream = shared.count(3)
        next(stream)
        request.cancel()
        outside = in_thread(contextvars.Context().run, lambda: shared.events)
        assert outside.result(LIMIT)[-1] == "finally"
        with pytest.raises(lifeguard.CallCancelledError):
            next(stream)


def test_each_read_is_under_the_deadline_around_it():
    with lifeguard.isolate(Engine, grace=0, restart=True) as engine:
        stream = engine.do(lambda: (step() for step in (int, hold_the_gil)))
        assert next(stream) == 0
        with pytest.raises(lifeguard.DeadlineError), lifeguard.deadline(0.05):
            next(stream)
        stream = engine.do(lambda: (step() for step in (int, crash)))
        assert next(stream) == 0
        with pytest.raises(lifeguard.CrashedError):
            next(stream)


def test_a_close_does_not_wait_for_a_stalled_reader():
    engine = lifeguard.isolate(Engine)
    pid, stream = engine.pid, engine.count(3)
    next(stream)
    in_thread(engine.close).result(LIMIT)
    assert is_gone(pid)
    with pytest.raises(lifeguard.CallCancelledError):
        next(stream)


def test_a_stream_outlives_the_lease_that_it_began_under_and_a_swap():
    engine = lifeguard.isolate(Engine)
    with lifeguard.Slot(engine) as slot:
        with slot.lease() as version:
            slot.swap(lifeguard.Handle(1, None))
            stream = version.count(3)
        assert engine.closed and list(stream) == [0, 1, 2]


def test_a_call_on_a_leased_version_goes_on_after_a_swap():
    with lifeguard.Slot(lifeguard.isolate(Engine)) as slot, slot.lease() as version:
        assert slot.swap(lifeguard.Handle(1, None)).closed
        assert lifeguard.call(version, lambda it: it.echo(1)) == 1
        assert lifeguard.submit(version, lambda it: it.echo(2)).result(LIMIT) == 2
        assert asyncio.run(lifeguard.acall(version, lambda it: it.echo(3))) == 3


def test_a_reader_that_waits_for_the_worker_of_its_own_stream_is_refused(shared, monkeypatch):
    monkeypatch.setattr(call, "_UNREAD", 0.01)
    for _ in shared.count(1):
        with pytest.raises(lifeguard.BusyError, match=r"count\(\) has a worker"):
            shared.echo()
