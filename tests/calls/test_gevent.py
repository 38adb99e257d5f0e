"""Under gevent a native call blocks every greenlet, so what stops it has to be a real thread."""

import textwrap

import pytest

from tests import children

PATCH = "from gevent import monkey; monkey.patch_all()\n"
IMPORTS = """
import gevent, lifeguard
from lifeguard.ort import InferenceSession
from tests.ort import models, runs
"""
SESSION = "session = InferenceSession(models.slow(), runs.with_threads(1))\n"
USE = """
import threading, tests.waiting
session.submit(None, models.steps(1), timeout=60).result()
tests.waiting.until(lambda: threading.active_count() == 1)  # gevent cannot patch under a thread
"""

ORDERS = {
    "patched first": PATCH + IMPORTS + SESSION,
    "patched after use": IMPORTS + SESSION + USE + PATCH.replace("()", "(ssl=False)"),
}


@pytest.fixture(params=ORDERS)
def run(request):
    pytest.importorskip("gevent")
    return lambda body: children.run_clean(ORDERS[request.param] + textwrap.dedent(body))


def test_every_timeout_stops_a_native_call(run):
    lines = run(
        """
        def in_a_deadline():
            with lifeguard.deadline(0.02):
                session.run(None, models.FOREVER)

        def outcome(way):
            try:
                way()
            except lifeguard.DeadlineError:
                print("stopped")

        for way in [
            in_a_deadline,
            lambda: session.run(None, models.FOREVER, timeout=0.02),
            lambda: session.run(None, models.FOREVER, timeout=0.02, interruptible=True),
            lambda: session.submit(None, models.FOREVER, timeout=0.02).result(),
        ]:
            outcome(way)
            gevent.spawn(outcome, way).get()
        """
    )
    assert lines == ["stopped"] * 8


def test_other_greenlets_run_while_one_waits_for_a_future(run):
    lines = run(
        """
        from concurrent.futures import wait

        def request(count):
            with lifeguard.deadline(60):
                return int(session.submit(None, models.steps(count)).result()[0])

        with lifeguard.deadline(None) as limit:
            endless = session.submit(None, models.FOREVER)
            endless.add_done_callback(lambda _: print(gevent.get_hub().main_hub))
            greenlets = [gevent.spawn(request, count % 5) for count in range(200)]
            print(sum(greenlet.get() for greenlet in greenlets), endless.done())
            gevent.spawn(limit.cancel)
            wait([endless])
        print(type(endless.exception()).__name__)
        """
    )
    assert lines == ["400 False", "True", "CallCancelledError"]


def test_a_gevent_timeout_around_a_deadline_stops_the_call(run):
    lines = run(
        """
        with gevent.Timeout(0.02, False), lifeguard.deadline(None):
            future = session.submit(None, models.FOREVER)
            future.result()
        print(type(future.exception()).__name__, session.handle.leases)
        """
    )
    assert lines == ["CallCancelledError 0"]
