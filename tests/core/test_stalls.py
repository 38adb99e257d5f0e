import asyncio
import itertools
import sys
import threading

import pytest

from lifeguard import Handle, Limit, Lock, ThreadPool
from lifeguard._core import holders
from lifeguard._core import wait as waiting
from tests.callers import Call
from tests.children import run
from tests.waiting import LIMIT, in_thread, until


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(waiting, "STALL", 0.01)


@pytest.mark.parametrize(
    ("wait", "said"),
    [
        (lambda handle: handle.close(), "'model' is leased by thread 'caller'"),
        (lambda handle: handle.lease().release(), "the lock is held by thread 'caller'"),
    ],
    ids=["close", "lock"],
)
def test_a_stalled_wait_says_once_what_it_waits_for(wait, said, gone, caplog):
    with gone("model", lock=Lock()) as handle:
        with Call(handle):
            waiter = in_thread(wait, handle)
            until(lambda: caplog.records)
            threading.Event().wait(0.3)  # two more looks
        waiter.result(LIMIT)
    [record] = caplog.records
    assert said in record.message
    assert "now at" in record.message


def test_one_explanation_serves_a_whole_line(gone, caplog):
    async def use(handle):
        async with handle.alease():
            pass

    async def stall(handle):
        async with handle.alease():
            line = [asyncio.create_task(use(handle)) for _ in range(20)]
            await asyncio.sleep(0)  # all are now in line
            while not caplog.records:
                await asyncio.sleep(0.1)
        await asyncio.gather(*line)

    with gone("model", lock=Limit(1)) as handle:
        asyncio.run(stall(handle))
    assert len(caplog.records) == 1


def test_a_destructor_that_outlasts_a_timeout_is_named(caplog):
    def never_returns(_):
        until(lambda: caplog.records)

    Handle(1, never_returns, name="model").close(timeout=0)
    assert "'model' is being destroyed by thread" in caplog.text


def test_the_exit_names_a_destructor_that_hangs():
    code = """
        import logging, os, threading, lifeguard
        class End(logging.StreamHandler):
            def emit(self, record):
                super().emit(record)
                os._exit(7)
        logging.getLogger("lifeguard").addHandler(End())
        lifeguard.set_exit_timeout(0)
        def hang(_):
            threading.Event().wait()
        model = lifeguard.Handle(1, hang, name="model")
    """
    result = run(code)
    assert result.returncode == 7
    assert "'model' is being destroyed by thread 'MainThread'" in result.stderr


@pytest.mark.parametrize("line", range(1, 11))
def test_a_handle_may_be_destroyed_while_its_stall_is_being_explained(line):
    def trace(frame, event, _):
        if event == "line" and frame.f_code.co_name == "_obstacles" and next(lines) == line:
            handle.close()
        return trace

    with ThreadPool(1) as pool:
        handle, lines = Handle(1, id, destroy_on=pool), itertools.count(1)
        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            said = holders.describe([handle._node])
        finally:
            sys.settrace(earlier)
        assert said == "" and handle.destroyed
