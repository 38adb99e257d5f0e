"""Queued runs and a Slot's lease go through a subclass's `run`."""

import asyncio
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import lifeguard
from lifeguard.ort import InferenceSession
from tests.ort import models
from tests.ort.models import FEED, FOREVER
from tests.ort.runs import until_running, with_threads
from tests.waiting import LIMIT, until


class Scaled(InferenceSession):
    scale = 10

    def run(self, names, feed):
        return super().run(names, {"x": self.scale * feed["x"]})[0][0, 1]


class Passing(InferenceSession):
    def run(self, *args):
        return super().run(*args)


@pytest.fixture
def held_back():
    """An executor, and an event that lets it begin."""
    proceed = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(proceed.wait, LIMIT)
        yield executor, proceed
        proceed.set()


def every_way(runner):
    queued = runner.submit(None, FEED, timeout=LIMIT).result(LIMIT)
    return {runner.run(None, FEED), queued, asyncio.run(runner.arun(None, FEED))}


def test_every_way_to_run_agrees():
    with Scaled(models.tiny()) as session:
        assert every_way(session) == lifeguard.call(session, every_way) == {20}
        with lifeguard.Slot(pickle.loads(pickle.dumps(session))) as slot, slot.lease() as leased:
            assert every_way(leased) == {20}


def test_a_run_that_is_set_on_the_instance(tiny):
    tiny.run = lambda names, feed: "mine"
    assert every_way(tiny) == lifeguard.call(tiny, every_way) == {"mine"}


def test_a_close_that_lets_calls_finish_lets_the_override_run(held_back):
    executor, proceed = held_back
    session = Scaled(models.tiny())
    future = session.submit(None, FEED, executor=executor)
    session.close(cancel=False, wait=False)
    proceed.set()
    assert future.result(LIMIT) == 20
    until(lambda: session.handle.destroyed)


def test_a_version_that_was_swapped_out_and_dropped_serves_its_queue(held_back):
    executor, proceed = held_back
    with lifeguard.Slot(Scaled(models.tiny())) as slot:
        future = lifeguard.submit(slot, every_way, executor=executor)
        old = slot.swap(Scaled(models.tiny(3)))
        handle = old.handle
        del old
        proceed.set()
        assert future.result(LIMIT) == {20}
        until(lambda: handle.destroyed)


def test_a_share_has_its_own_attributes_or_is_refused():
    with Scaled(models.tiny()) as session, session.share() as share:
        share.scale = 100
        assert [lifeguard.call(each, every_way) for each in (session, share)] == [{20}, {200}]
        with session.handle.lease(), pytest.raises(TypeError, match="whose run"):
            lifeguard.call(share, every_way)


def test_a_dropped_session_still_closes_itself():
    session = Scaled(models.tiny())
    lifeguard.call(session, every_way)
    alive = weakref.ref(session._sess)
    del session
    until(lambda: alive() is None)


def test_an_override_is_stopped_in_its_queue_and_in_its_run(held_back):
    executor, _ = held_back
    session = Passing(models.slow(), with_threads(1))
    assert type(session.submit(None, FOREVER, timeout=0.02).exception()) is lifeguard.DeadlineError
    runs = [session.submit(None, FOREVER), session.submit(None, FOREVER, executor=executor)]
    until_running()
    session.close(timeout=LIMIT)
    assert {type(run.exception(LIMIT)) for run in runs} == {lifeguard.CallCancelledError}


def test_an_override_that_queues_itself_is_refused():
    class Circular(InferenceSession):
        def run(self, names, feed):
            return self.submit(names, feed).result(LIMIT)

    with Circular(models.tiny()) as session, pytest.raises(TypeError, match="cannot call submit"):
        session.run(None, FEED)
