"""Exiting with work in flight, in child processes on a poisoned heap."""

import pytest

from tests import children
from tests.ort.runs import UNWINDS_DAEMONS
from tests.platforms import killed_by

SETUP = """
import asyncio, os, signal, sys, threading, time
import numpy as np
import onnxruntime
import lifeguard
from lifeguard.ort import InferenceSession
from lifeguard.ort._dropin.run_options import OwnOptions as UncopiedOptions
from tests.ort.runs import linger_at_exit, until_running, with_threads

forever = {"steps": np.array(2**62)}
short = {"steps": np.array(1)}

def daemon(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread

def repeat(function, *args):
    while True:
        function(*args)

def load(kind=InferenceSession):
    return kind(sys.argv[1], with_threads(2))
"""

IN_FLIGHT = {
    "every kind of run": """
        session = load()
        daemon(session.run, None, forever)
        daemon(session.run, None, forever, onnxruntime.RunOptions())
        daemon(lambda: session.submit(None, forever, timeout=3600).result())
        daemon(lambda: asyncio.run(session.arun(None, forever)))
        session.run_async(None, forever, lambda *_: None, None)
        until_running(5)
        for _ in range(50):
            session.submit(None, forever)
    """,
    "short runs and loads": """
        session = load()
        daemon(repeat, session.run, None, short)
        daemon(repeat, load)
        time.sleep(0.05)
    """,
    "options that cannot be copied, after an earlier close": """
        session = load()
        daemon(session.run, None, forever, UncopiedOptions())
        until_running()
        session.close(wait=False)
    """,
    "a loop that has closed": """
        async def main():
            global task
            task = asyncio.ensure_future(load().arun(None, forever, UncopiedOptions()))
            await asyncio.to_thread(until_running)
        asyncio.run(main())
    """,
}


def script(body):
    return SETUP + "\n".join(line[8:] for line in body.splitlines())


@pytest.mark.parametrize("cycles", [1, pytest.param(10, marks=pytest.mark.slow)])
@pytest.mark.parametrize("body", IN_FLIGHT.values(), ids=IN_FLIGHT)
def test_the_exit_is_clean(slow_path, body, cycles):
    for _ in range(cycles):
        result = children.run(script(body) + "\nsys.exit(3)", slow_path)
        assert (result.returncode, result.stderr) == (3, "")


@pytest.mark.skipif(not UNWINDS_DAEMONS, reason="this Python may park a daemon thread at exit")
def test_control_a_stock_session_crashes_at_exit(slow_path):
    body = """
        session = load(onnxruntime.InferenceSession)
        linger_at_exit(daemon(repeat, session.run, None, {"steps": np.array(2000)}))
        until_running()
    """
    assert children.run(script(body), slow_path).returncode < 0
    guarded = body.replace("onnxruntime.InferenceSession", "")
    assert children.run_clean(script(guarded), slow_path) == []


@pytest.mark.parametrize("load", ["InferenceSession", "Runtime().session"])
@pytest.mark.parametrize("before", ["pass", "lifeguard.shutdown(timeout=0)"])
def test_the_exit_waits_for_a_load_that_outlasts_its_timeout(slow_path, load, before):
    body = f"""
        import contextlib, warnings
        from lifeguard.ort import Runtime
        from lifeguard._loading.heap import Footprint
        from tests.waiting import until

        def last_step(*_):
            began.set()
            until(lambda: not threading.main_thread().is_alive())
            time.sleep(0.5)  # well past the exit's timeout
            print("ended", flush=True)

        warnings.simplefilter("ignore", ResourceWarning)
        began, Footprint.settle = threading.Event(), last_step
        lifeguard.set_exit_timeout(0)
        with contextlib.suppress(lifeguard.CallCancelledError), lifeguard.deadline(None) as request:
            daemon(lambda: (began.wait(), request.cancel()))
            {load}(sys.argv[1])
        {before}
    """
    result = children.run(script(body), slow_path)
    assert (result.returncode, result.stdout) == (0, "ended\n"), result.stderr


def test_sigterm_stops_an_interruptible_run(slow_path):
    body = """
        lifeguard.close_on_signals(signal.SIGTERM)
        witness = lifeguard.Handle(1, lambda _: print("destroyed", flush=True))
        from tests.platforms import send_signal
        daemon(lambda: (until_running(), send_signal(signal.SIGTERM)))
        InferenceSession(sys.argv[1], with_threads(2), owner=witness).run(
            None, forever, interruptible=True
        )
    """
    result = children.run(script(body), slow_path)
    assert (result.returncode, result.stdout, result.stderr) == (killed_by(15), "destroyed\n", "")
