"""Close frees the native session, whatever the user still holds, and never under a call."""

import gc
import threading
import weakref

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi import _pybind_state as native

import lifeguard
from lifeguard.ort import InferenceSession
from tests import children
from tests.ort import models
from tests.ort.models import FEED, FOREVER, X
from tests.ort.runs import native_session, threads, until_running, with_threads
from tests.waiting import LIMIT, in_thread, until


def error_of(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    return caught.value


def bound_outputs(session):
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding, binding.get_outputs(), binding.get_outputs_as_ortvaluevector()


HOLDERS = {
    "inputs": lambda session: session.get_inputs(),
    "metadata": lambda session: session.get_modelmeta(),
    "run error": lambda session: error_of(session.run, ["z"], FEED),
    "ort values error": lambda session: error_of(session.run_with_ort_values, ["z"], {"x": X}),
    "binding": bound_outputs,
}


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_close_frees_the_session_and_its_threads(hold):
    before = threads()
    session = InferenceSession(models.tiny(), with_threads(4))
    started = threads() - before
    assert len(started) >= 3
    alive = native_session(session)
    held = hold(session), session.get_session_options()
    session.close()
    assert held is not None
    assert alive() is None
    until(lambda: not started & threads())


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_control_the_same_objects_keep_a_stock_session_alive(hold):
    if hold is bound_outputs and not hasattr(onnxruntime.IOBinding, "_capture_signature"):
        pytest.skip("this version's binding dangles instead")
    session = onnxruntime.InferenceSession(models.tiny())
    alive = native_session(session)
    held = hold(session)
    del session
    gc.collect()
    assert held is not None
    assert alive() is not None


@pytest.mark.usefixtures("no_collector")
def test_dropping_a_session_frees_it_without_a_warning():
    session = InferenceSession(models.tiny())
    session.run(None, FEED, timeout=LIMIT)
    alive = native_session(session)
    del session
    assert alive() is None


def test_a_queued_run_keeps_a_dropped_session():
    run = InferenceSession(models.tiny()).submit(None, FEED)
    np.testing.assert_array_equal(run.result(LIMIT)[0], 2 * X)


def test_an_owner_closes_the_session_in_mid_run():
    with lifeguard.Scope() as scope:
        session = InferenceSession(models.slow(), with_threads(2), owner=scope)
        run = in_thread(session.run, None, FOREVER)
        until_running()
    assert session.closed
    assert session.handle.destroyed
    assert type(run.exception(LIMIT)) is lifeguard.CallCancelledError
    with pytest.raises(lifeguard.ClosedError):
        InferenceSession(models.tiny(), owner=scope)


def test_close_without_waiting_leaves_the_last_run_to_free_it(slow):
    alive = native_session(slow)
    run = slow.submit(None, FOREVER)
    until_running()
    slow.close(cancel=False, wait=False)
    assert slow.closed
    assert alive() is not None
    run.cancel()
    until(lambda: alive() is None)


@pytest.fixture
def paused_load(monkeypatch):
    """Hold each load between reading the model and initializing it."""
    entered, proceed = threading.Event(), threading.Event()
    initialize = native.InferenceSession.initialize_session

    def pause(*args):
        entered.set()
        assert proceed.wait(LIMIT)
        initialize(*args)

    monkeypatch.setattr(native.InferenceSession, "initialize_session", pause)
    return entered, proceed


def test_a_load_is_a_call_in_flight(paused_load):
    entered, proceed = paused_load
    scope = lifeguard.Scope()
    load = in_thread(InferenceSession, models.tiny(), owner=scope)
    assert entered.wait(LIMIT)
    with pytest.raises(lifeguard.BusyError):
        scope.close(cancel=False, timeout=0.02)
    proceed.set()
    assert load.result(LIMIT).closed
    scope.close()
    assert scope.destroyed


@pytest.mark.skipif(
    not hasattr(onnxruntime.SessionOptions, "set_load_cancellation_flag"),
    reason="this onnxruntime cannot cancel a load",
)
def test_close_cancels_a_load(paused_load):
    entered, proceed = paused_load
    scope = lifeguard.Scope()
    load = in_thread(InferenceSession, models.tiny(), owner=scope)
    assert entered.wait(LIMIT)
    with pytest.raises(lifeguard.BusyError):
        scope.close(timeout=0.02)
    proceed.set()
    assert type(load.exception(LIMIT)) is lifeguard.CallCancelledError
    scope.close()


@pytest.mark.usefixtures("no_collector")
def test_a_failed_load_keeps_nothing_alive_through_its_error(monkeypatch):
    made = []

    def fail(session, *_):
        made.append(weakref.ref(session))
        raise RuntimeError("no such device")

    def load():
        options = with_threads(2)
        made.append(weakref.ref(options))
        return [options]

    monkeypatch.setattr(native.InferenceSession, "initialize_session", fail)
    with lifeguard.Scope() as scope:
        idle = scope.refs
        with pytest.raises(RuntimeError, match="no such device") as caught:
            InferenceSession(models.tiny(), load().pop(), owner=scope)
        assert caught.value.__cause__ is not None  # the fallback failed too
        assert [alive() for alive in made] == [None] * 3
        assert scope.refs == idle


@pytest.mark.parametrize("cycles", [16, pytest.param(300, marks=pytest.mark.slow)])
def test_closing_under_every_kind_of_run_on_a_poisoned_heap(cycles):
    lines = children.run_clean(
        """
        import sys, time
        import lifeguard
        from lifeguard.ort import InferenceSession
        from tests.ort import models, runs
        from tests.waiting import in_thread

        feed = models.steps(2)

        def bound(session):
            binding = session.io_binding()
            binding.bind_cpu_input("steps", feed["steps"].reshape(1))
            binding.bind_output("y")
            try:
                session.run_with_iobinding(binding)
            except ValueError as error:  # as with stock, set_providers outdates a binding
                assert "the session that created it" in str(error)
                return bound(session)
            return binding.copy_outputs_to_cpu()

        def reloaded(session):
            session.set_providers(["CPUExecutionProvider"])
            return session.run(None, feed)

        def repeat(way, session):
            try:
                while True:
                    assert way(session) == [2]
            except (lifeguard.ClosedError, lifeguard.CallCancelledError):
                pass

        ways = [
            lambda session: session.run(None, feed),
            lambda session: session.submit(None, feed, timeout=60).result(),
            bound,
            reloaded,
        ]
        model = models.slow(64)
        for cycle in range(int(sys.argv[1])):
            session = InferenceSession(model, runs.with_threads(2))
            callers = [in_thread(repeat, way, session) for way in ways]
            time.sleep(cycle % 8 / 1000)
            session.close()
            assert session.handle.destroyed
            for caller in callers:
                caller.result()
        print("done")
        """,
        cycles,
        timeout=200,
    )
    assert lines == ["done"]
