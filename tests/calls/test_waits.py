"""Deadlines and calls together with Lock, Limit, alease and adopt."""

import anyio
import pytest

from lifeguard import (
    CallCancelledError,
    DeadlineError,
    Handle,
    Limit,
    Lock,
    Slot,
    acall,
    adopt,
    call,
    deadline,
    submit,
)
from lifeguard._calls.job import PER_RESOURCE
from lifeguard._core import deadlock
from tests.callers import Call
from tests.calls.engine import WAYS, Engine, in_this_context, never_called, work_under_a_lease
from tests.waiting import LIMIT, in_thread, until


@pytest.fixture(params=["Lock", "Limit"])
def locked(request, engine):
    lock = Lock() if request.param == "Lock" else Limit(1)
    with Handle(engine, None, name="engine", lock=lock) as handle:
        yield handle
        assert in_thread(call, handle, type).result(LIMIT) is Engine  # no place was lost


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_timeout_covers_the_wait_for_a_place(locked, way):
    with Call(locked):
        with pytest.raises(DeadlineError, match="'engine'"):
            way(locked, never_called, timeout=0.02, cancel=never_called)
        assert locked.leases == 1


def test_a_deadline_ends_a_plain_leases_wait(locked):
    with Call(locked), pytest.raises(DeadlineError), deadline(0.02):
        locked.lease()


def test_a_stopped_request_cleans_up_inside_its_lease_or_after_its_block():
    with Handle(1, None, lock=Lock()) as handle:
        with deadline(None) as request, handle.lease():
            request.cancel()
            with handle.lease() as inside:
                assert inside == 1
        with Call(handle):
            later = in_this_context(lambda: handle.lease().release())
            until(lambda: later.done() or deadlock._sleeps)
        assert later.result(LIMIT) is None


def test_a_deadline_ends_the_wait_of_a_with_block():
    lock = Lock()
    with Handle(1, None, lock=lock) as handle, Call(handle), deadline(None) as request:
        waiting = in_this_context(lock.__enter__)
        until(lambda: request._waiters)
        request.cancel()
        assert type(waiting.exception(LIMIT)) is CallCancelledError


def test_a_close_turns_away_the_calls_that_wait_for_a_place(engine):
    with Handle(engine, None, lock=Limit(2)) as handle:
        futures = [submit(handle, Engine.work, cancel=Engine.interrupt) for _ in range(20)]
        engine.until_working(2)
    assert {type(future.exception(LIMIT)) for future in futures} == {CallCancelledError}


def test_a_limit_bounds_submitted_calls():
    inside, counts = [], []

    def count(_):
        inside.append(None)
        counts.append(len(inside))
        until(lambda: len(counts) >= 2)
        inside.pop()

    with Handle(1, None, lock=Limit(2)) as handle:
        for future in [submit(handle, count) for _ in range(50)]:
            future.result(LIMIT)
    assert max(counts) == 2


def test_a_call_that_has_its_place_is_not_queued_behind_those_that_wait_for_it():
    with Handle(1, None, lock=Limit(1)) as handle:
        with (lease := handle.lease()):
            waiting = [submit(handle, str) for _ in range(PER_RESOURCE)]
            placed = submit(lease, str)
        assert {future.result(LIMIT) for future in [placed, *waiting]} == {"1"}


def test_a_waiter_stopped_as_it_is_admitted_gives_its_place_back(locked):
    def wait_in_line():
        with request, locked.lease():
            pass

    for turn in range(100):
        request = deadline(None)
        with locked.lease():
            waiting = in_thread(wait_in_line)
            until(lambda: request._waiters)  # noqa: B023
            if turn % 2:
                request.cancel()
        request.cancel()
        assert type(waiting.exception(LIMIT)) in (CallCancelledError, type(None))
        assert locked.leases == 0


@pytest.mark.anyio
async def test_a_deadline_ends_an_awaited_wait(locked):
    with Call(locked), pytest.raises(DeadlineError), deadline(0.02):
        async with locked.alease():
            never_called(None)


@pytest.mark.anyio
async def test_a_task_cancelled_as_it_is_admitted_gives_its_place_back(engine):
    async def wait_in_line():
        async with handle.alease():
            await anyio.sleep_forever()

    with Handle(engine, None, lock=Limit(1)) as handle:
        for cancel_first in True, False:
            async with anyio.create_task_group() as tasks, handle.alease():
                tasks.start_soon(wait_in_line)
                await anyio.wait_all_tasks_blocked()
                if cancel_first:
                    tasks.cancel_scope.cancel()
                else:
                    tasks.start_soon(cancel, tasks.cancel_scope)
            assert handle.leases == 0
        assert await acall(handle, type, timeout=LIMIT) is Engine


async def cancel(scope):
    scope.cancel()


@pytest.mark.anyio
async def test_tasks_and_threads_take_turns_under_one_limit():
    inside, most = [], []

    def on_a_thread(_):
        inside.append(None)
        most.append(len(inside))
        inside.pop()

    async def stream():
        with deadline(LIMIT):
            async with handle.alease():
                inside.append(None)
                await anyio.sleep(0.001)
                most.append(len(inside))
                inside.pop()
            await acall(handle, on_a_thread)

    with Handle(1, None, lock=Limit(1)) as handle:
        async with anyio.create_task_group() as tasks:
            for _ in range(20):
                tasks.start_soon(stream)
    assert most == [1] * 40


def pipeline(engine):
    """Two stages, as another package would make them: nothing owns them."""
    return adopt(lambda: [Handle(engine, id), Handle(engine, id)], name="pipeline")


def test_a_submitted_request_finishes_on_the_version_it_began(engine, blocked_executor):
    def both_stages(stages):
        return [call(stage, id) for stage in stages]

    with Slot(old := pipeline(engine)) as slot:
        queued = submit(slot, both_stages, timeout=LIMIT, executor=blocked_executor)
        slot.swap(pipeline(Engine()))
        blocked_executor.release.set()
        assert queued.result(LIMIT) == [id(engine)] * 2
        until(lambda: old.destroyed)


def test_cancelling_one_request_on_a_pipeline_leaves_the_others(engine):
    def first_stage(stages):
        return work_under_a_lease(stages[0])

    with pipeline(engine) as whole:
        mine = submit(whole, first_stage)
        with deadline(None):
            other = in_this_context(whole_lease_then, whole, first_stage)
        engine.until_working(2)
        mine.cancel()
        assert (mine.result(LIMIT), other.done()) == ("stopped", False)
        whole.cancel(owned=True)
        assert other.result(LIMIT) == "stopped"


def whole_lease_then(whole, function):
    with whole.lease() as stages:
        return function(stages)


def test_a_factory_that_passes_its_deadline_leaves_nothing_open(engine):
    made = []

    def factory():
        made.append(Handle(engine, id))
        call(made[0], Engine.work, cancel=Engine.interrupt)  # a warm-up

    with pytest.raises(DeadlineError), deadline(0.02):
        adopt(factory)
    assert made[0].destroyed
