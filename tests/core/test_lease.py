import copy
import os
import sys
import sysconfig
import threading
import weakref

import pytest

import lifeguard
from lifeguard import BusyError, ClosedError, Handle
from tests.callers import Call
from tests.children import run_clean
from tests.waiting import LIMIT, in_thread, until

# An audit would send these leases down the slow path.
pytestmark = pytest.mark.lifeguard(allow=["*"])


def test_the_intended_twin_is_running():
    if os.environ.get("LIFEGUARD_PURE") == "1":
        assert not lifeguard.ACCELERATED
    elif not os.environ.get("CI") and not lifeguard.ACCELERATED:
        pytest.skip("the C gate was not built")
    else:
        assert lifeguard.ACCELERATED


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="has a GIL")
def test_import_leaves_the_gil_off():
    assert run_clean("import lifeguard, sys; print(sys._is_gil_enabled())") == ["False"]


def test_lease_is_taken_at_once_and_released_once(gone):
    with gone("a") as handle:
        first, second = handle.lease(), handle.lease()
        assert (handle.leases, first.value) == (2, "a")
        in_thread(first.release).result(LIMIT)
        first.release()
        assert handle.leases == 1
        second.release()
        for use in (lambda: first.value, first.__enter__, first.branch):
            with pytest.raises(ClosedError, match="released"):
                use()


def test_bad_input(gone):
    with gone("a") as handle:
        for arguments in ({"on_cancel": 3}, {"unknown": 3}):
            with pytest.raises(TypeError, match=next(iter(arguments))):
                handle.lease(**arguments)
        with pytest.raises(TypeError):
            handle.lease(print)
        with pytest.raises(TypeError):
            copy.copy(handle.lease())
    assert gone == ["a"]


def test_released_lease_holds_nothing():
    class Thing:
        def __call__(self):
            pass

    value, hook = Thing(), Thing()
    handle = Handle(value, None)
    lease = handle.lease(on_cancel=hook)
    watched = [weakref.ref(each) for each in (value, hook, handle)]
    lease.release()
    handle.close()
    del value, hook, handle
    assert [ref() for ref in watched] == [None] * 3


def test_dropped_lease_finishes_a_close(gone):
    handle = gone("a")
    lease = handle.lease()
    handle.close()
    assert gone == []
    del lease
    assert gone == ["a"]


def test_holder_is_whoever_entered_it(gone):
    handle = gone("a")
    lease = handle.lease()
    in_thread(lease.__enter__).result(LIMIT)
    with pytest.raises(BusyError):
        handle.close(timeout=0)
    lease.release()
    assert gone == ["a"]


def test_a_lease_cannot_be_entered_twice_and_the_attempt_does_not_end_it(gone):
    handle = gone("a")
    with (lease := handle.lease()):
        with pytest.raises(RuntimeError, match=r"entered already.*branch\(\)"), lease:
            pytest.fail("entered")
        assert type(in_thread(lease.__enter__).exception(LIMIT)) is RuntimeError
        handle.close()
        assert (gone, lease.value) == ([], "a")
    assert gone == ["a"]


def test_handoff_has_no_holder(gone):
    handle = gone("a")
    lease = handle.lease(handoff=True)
    with pytest.raises(BusyError, match="queued work"):
        handle.close(timeout=0)
    lease.release()
    assert gone == ["a"]


def test_new_thread_is_not_mistaken_for_a_dead_holder(gone):
    handle, leases = gone("a"), []
    taker = threading.Thread(target=lambda: leases.append(handle.lease()))
    taker.start()
    taker.join()
    until(lambda: not os.path.exists(f"/proc/self/task/{taker.native_id}"))
    with pytest.raises(BusyError):
        in_thread(handle.close, timeout=0).result(LIMIT)
    leases.clear()


def test_on_cancel_runs_once_and_never_after_release(gone):
    with gone("a") as handle:
        calls = []
        first = handle.lease(on_cancel=lambda: calls.append("first"))
        second = handle.lease(on_cancel=lambda: calls.append("second"))
        second.release()
        for cancel in (first.cancel, second.cancel, handle.cancel):
            cancel()
        assert calls == ["first"]
        assert (first.cancelled, second.cancelled, handle.closed) == (True, False, False)
        first.release()


def test_release_waits_for_a_running_on_cancel(gone):
    started, finish, order = threading.Event(), threading.Event(), []

    def hook():
        started.set()
        finish.wait(LIMIT)
        order.append("hook")

    with gone("a") as handle:
        lease = handle.lease(on_cancel=hook)
        canceller = in_thread(lease.cancel)
        assert started.wait(LIMIT)
        releaser = in_thread(lambda: (lease.release(), order.append("release")))
        until(lambda: handle.leases == 0)
        finish.set()
        canceller.result(LIMIT), releaser.result(LIMIT)
    assert order == ["hook", "release"]


def test_on_cancel_may_release_its_lease_or_fail(gone, caplog):
    handle = gone("a")
    failing = handle.lease(on_cancel=lambda: 1 / 0)
    lease = handle.lease(on_cancel=lambda: lease.release(), handoff=True)
    handle.close()
    assert handle.leases == 1
    assert "ZeroDivisionError" in caplog.text
    failing.release()
    assert gone == ["a"]


def test_system_exit_in_one_on_cancel_does_not_stop_the_others(gone):
    with gone("a") as handle:
        hooks = [lambda: gone.append("hook"), sys.exit, lambda: gone.append("hook")]
        leases = [handle.lease(on_cancel=hook) for hook in hooks]
        with pytest.raises(SystemExit):
            handle.cancel()
        assert gone == ["hook", "hook"]
        for lease in leases:
            lease.release()


@pytest.mark.parametrize("cancel", [False, True])
def test_branch_continues_a_call_after_close_has_begun(cancel, gone):
    handle, hooks = gone("a"), []
    with Call(handle) as call:
        handle.close(cancel=cancel, wait=False)
        branch = call.lease.branch(on_cancel=lambda: hooks.append(1))
    assert (branch.value, branch.cancelled, len(hooks), gone) == ("a", cancel, cancel, [])
    branch.release()
    assert gone == ["a"]


INTERRUPTS = """
    import signal, sys, lifeguard

    class PythonLease:
        count = 0
        def __enter__(self): PythonLease.count += 1
        def __exit__(self, *exc_info): PythonLease.count -= 1

    handle = lifeguard.Handle(1, None, lock=lifeguard.Lock() if sys.argv[1] == "locked" else None)
    lease = PythonLease if sys.argv[1] == "control" else handle.lease
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    stuck = 0
    for i in range(1000):
        try:
            signal.setitimer(signal.ITIMER_REAL, 2e-5 + i * 1e-7)
            while True:  # a swallowed interrupt hangs here
                with lease():
                    pass
        except KeyboardInterrupt:
            if lifeguard.ACCELERATED:
                stuck += handle.leases
        stuck += handle.leases + PythonLease.count
        if sys.argv[1] == "locked":
            stuck += len(handle._node.lock._holders())
    print(stuck)
"""


@pytest.mark.parametrize("kind", ["plain", "locked"])
def test_ctrl_c_leaves_no_lease_behind(kind):
    assert run_clean(INTERRUPTS, kind) == ["0"]


def test_control_ctrl_c_breaks_a_python_context_manager():
    assert run_clean(INTERRUPTS, "control") != ["0"]
