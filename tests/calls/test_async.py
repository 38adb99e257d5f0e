"""Every awaitable, under asyncio and Trio. anyio drives both."""

import asyncio
import threading

import anyio
import pytest

import lifeguard
from lifeguard import CallCancelledError, DeadlineError, Handle, Slot, acall, call, deadline
from lifeguard.ort import InferenceSession, Runtime
from tests.calls.engine import Engine, never_called
from tests.ort import models
from tests.ort.runs import native_runs, with_threads
from tests.waiting import LIMIT, until

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


async def eventually(condition):
    with anyio.fail_after(LIMIT):
        while not condition():
            await anyio.sleep(0.001)


async def test_many_calls_at_once_all_off_the_loop(handle):
    threads = []

    async def one():
        threads.append(await acall(handle, lambda _: threading.current_thread()))

    async with anyio.create_task_group() as tasks:
        for _ in range(100):
            tasks.start_soon(one)
    assert len(threads) == 100
    assert threading.current_thread() not in threads


async def test_a_cancelled_task_leaves_at_once_and_its_lease_stays_until_the_return(handle, engine):
    asked = threading.Event()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: acall(handle, Engine.work, cancel=lambda _: asked.set()))
        await eventually(lambda: engine.working)
        tasks.cancel_scope.cancel()
    assert asked.is_set()
    assert handle.leases > 0
    engine.interrupt()
    await eventually(lambda: handle.leases == 0)


async def test_a_call_in_a_cancelled_scope_is_never_queued(handle, blocked_executor, monkeypatch):
    monkeypatch.setattr(blocked_executor, "submit", never_called)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await acall(handle, never_called, executor=blocked_executor)
    assert scope.cancelled_caught
    assert handle.leases == 0


async def test_a_cancelled_task_stops_the_pipeline_that_it_left_on_a_thread(handle, engine):
    errors = []

    def pipeline():
        for _ in range(2):
            try:
                call(handle, Engine.work, cancel=Engine.interrupt)
            except CallCancelledError as error:
                errors.append(error)

    async def request():
        with deadline(None):
            await anyio.to_thread.run_sync(pipeline, abandon_on_cancel=True)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(request)
        await eventually(lambda: engine.working)
        tasks.cancel_scope.cancel()
    await eventually(lambda: len(errors) == 2)


async def test_each_task_has_its_own_deadline(handle):
    outcomes = {}

    async def request(seconds):
        with deadline(seconds) as limit:
            await eventually(lambda: limit.cancelled or outcomes)
            try:
                outcomes[seconds] = await acall(handle, type)
            except DeadlineError as error:
                outcomes[seconds] = type(error)

    async with anyio.create_task_group() as tasks:
        for seconds in 0.01, 3600:
            tasks.start_soon(request, seconds)
    assert outcomes == {0.01: DeadlineError, 3600: Engine}


async def test_aclose_stops_an_awaited_call(engine):
    async def stopped():
        with pytest.raises(CallCancelledError):
            await acall(slot, Engine.work, cancel=Engine.interrupt)

    async with anyio.create_task_group() as tasks, Slot(handle := Handle(engine, id)) as slot:
        tasks.start_soon(stopped)
        await eventually(lambda: engine.working)
    assert handle.destroyed


@pytest.mark.parametrize("kind", ["InferenceSession", "Runtime", "unloadable Runtime"])
async def test_a_session_runs_times_out_and_is_cancelled(kind):
    async with lifeguard.Scope() as scope:
        if kind == "InferenceSession":
            session = InferenceSession(models.slow(), with_threads(1), owner=scope)
        else:
            runtime = Runtime(threads=1, unload=kind != "Runtime", owner=scope)
            session = runtime.session(models.slow(), log_severity_level=4)
        assert await session.arun(None, models.steps(3)) == [3]
        with pytest.raises(DeadlineError), deadline(0.02):
            await session.arun(None, models.FOREVER)
        with pytest.raises(DeadlineError), deadline(0.02):
            session.run(None, models.FOREVER)
        with anyio.move_on_after(0.02):
            await session.arun(None, models.FOREVER)
        await eventually(lambda: session.handle.leases == native_runs() == 0)
    assert session.handle.destroyed


def test_asyncios_own_timeout_stops_a_call(handle):
    async def main():
        async with asyncio.timeout(0.02):
            await acall(handle, Engine.work, cancel=Engine.interrupt)

    with pytest.raises(TimeoutError):
        asyncio.run(main())
    until(lambda: handle.leases == 0)


def test_an_unknown_event_loop_gets_an_error_and_no_call(handle):
    with pytest.raises(RuntimeError, match="asyncio, Trio or anyio"):
        acall(handle, never_called).send(None)
    assert handle.leases == 0
