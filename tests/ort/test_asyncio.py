import asyncio
import pickle
import threading
import weakref

import numpy as np
import pytest
from onnxruntime.capi import _pybind_state as native

import lifeguard
from lifeguard.ort import InferenceSession
from lifeguard.ort._dropin.run_options import OwnOptions
from tests.ort import models
from tests.ort.models import FEED, FOREVER, X, steps
from tests.ort.runs import native_runs, until_running, with_threads
from tests.waiting import LIMIT, until


async def started(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.to_thread(until_running)
    return task


def deleting_thread(session):
    """A list that gets the thread on which the native session is deleted."""
    threads = []
    weakref.finalize(session._sess, lambda: threads.append(threading.current_thread()))
    return threads


def test_many_runs_at_once(slow):
    async def main():
        return await asyncio.gather(*(slow.arun(None, steps(count)) for count in range(40)))

    assert asyncio.run(main()) == [[count] for count in range(40)]


def test_errors_and_deadlines_reach_the_task(slow):
    async def main():
        with pytest.raises(ValueError, match="Required inputs"):
            await slow.arun(None, {})
        with pytest.raises(lifeguard.DeadlineError):
            await slow.arun(None, FOREVER, timeout=0.01)

    asyncio.run(main())


def test_cancelling_the_task_stops_the_run(slow):
    async def main():
        task = await started(slow.arun(None, FOREVER))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return await slow.arun(None, steps(3))

    assert asyncio.run(main()) == [3]
    until(lambda: slow.handle.leases == 0)


def test_a_cancelled_task_keeps_the_lease_until_the_native_call_returns(slow):
    options = OwnOptions()  # as if made before the import, so that only the test can end the run

    async def main():
        task = await started(slow.arun(None, FOREVER, options))
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert (native_runs(), slow.handle.leases) == (1, 1)
    options.terminate = True  # the run ends after its loop has closed
    until(lambda: slow.handle.leases == 0)


def test_aclose_stops_runs_and_frees_the_session_off_the_loop():
    async def main():
        async with InferenceSession(models.slow(), with_threads(2)) as session:
            deleted_on = deleting_thread(session)
            task = await started(session.arun(None, FOREVER))
        assert session.handle.destroyed
        with pytest.raises(lifeguard.CallCancelledError):
            await task
        with pytest.raises(lifeguard.ClosedError):
            await session.arun(None, FOREVER)
        return deleted_on

    [thread] = asyncio.run(main())
    assert thread is not threading.current_thread()


def test_the_loop_turns_while_aclose_drains(slow):
    async def main():
        task = await started(slow.arun(None, FOREVER))
        closing = asyncio.create_task(slow.aclose(cancel=False))
        while not slow.closed:
            await asyncio.sleep(0)
        assert not closing.done()
        task.cancel()
        await closing

    asyncio.run(main())
    assert slow.handle.destroyed


def test_a_session_dropped_on_the_loop_is_freed_elsewhere():
    async def main():
        session = InferenceSession(models.tiny())
        deleted_on = deleting_thread(session)
        await session.arun(None, FEED)
        del session
        await asyncio.to_thread(until, lambda: deleted_on)
        return deleted_on

    [thread] = asyncio.run(main())
    assert thread is not threading.current_thread()


def test_a_first_use_loads_off_the_loop(tiny, monkeypatch):
    loaded_on = []
    initialize = native.InferenceSession.initialize_session

    def record(*args):
        loaded_on.append(threading.current_thread())
        initialize(*args)

    monkeypatch.setattr(native.InferenceSession, "initialize_session", record)
    with pickle.loads(pickle.dumps(tiny)) as session:
        [y] = asyncio.run(session.arun(None, FEED, timeout=LIMIT))
    np.testing.assert_array_equal(y, 2 * X)
    [thread] = loaded_on
    assert thread is not threading.current_thread()
