"""What must not grow with the number of handles or attempts. Counted, never timed."""

import gc
import os
import sys
import threading
import tracemalloc

import pytest

from lifeguard import BusyError, Handle, Lock, Scope
from tests.callers import Call
from tests.children import run_clean
from tests.waiting import until

pytestmark = pytest.mark.lifeguard(allow=["*"])  # an audit records each of them


def calls_made_by(function):
    calls = []
    sys.setprofile(lambda frame, event, argument: calls.append(None))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(calls)


def objects_left_by(function, times):
    """Unlike bytes, these leave out what a free-threaded Python frees some time later."""

    def count_after(calls):
        for _ in range(calls):
            function()
        gc.collect()
        return len(gc.get_objects())

    before = count_after(1)
    return (count_after(times) - before) / times


def bytes_left_by(function, times):
    function()
    gc.collect()
    tracemalloc.start()
    try:
        for _ in range(times):
            function()
        gc.collect()
        return tracemalloc.get_traced_memory()[0] / times
    finally:
        tracemalloc.stop()


def test_keep_ignores_idle_children():
    def cost(children):
        with Scope() as scope:
            for _ in range(children):
                Handle(1, None, owner=scope)
            scope.keep("key", object())
            return calls_made_by(lambda: scope.keep("key", object()))

    assert cost(300) == cost(1)


def test_destructors_that_wait_for_one_lock_share_one_thread_and_one_turn():
    lock, threads = Lock(), []
    with lock:
        for _ in range(300):
            Handle(1, lambda _: threads.append(threading.get_ident()), lock=lock).close(wait=False)
        until(lambda: lock._waiting)
        assert (lock._waiting, threads) == (1, [])
    until(lambda: len(threads) == 300)
    assert len(set(threads)) == 1


@pytest.mark.parametrize("obstacle", ["lease", "lock"])
def test_a_close_that_is_retried_piles_nothing_up(obstacle):
    def retry():
        with pytest.raises(BusyError):
            scope.close(timeout=0)

    scope, lock = Scope(), Lock()
    children = [Handle(1, id, owner=scope, lock=lock) for _ in range(50)]
    with Handle(1, None, lock=lock) as other, Call(children[0] if obstacle == "lease" else other):
        assert objects_left_by(retry, 200) < 0.5
    until(lambda: scope.destroyed)


def test_a_handle_in_a_threads_locals_leaves_nothing():
    code = """
        import threading, lifeguard
        from lifeguard._platform.stdlib import has_gil
        from tests.core.test_growth import bytes_left_by, objects_left_by
        def request():
            local.handle = lifeguard.Handle(1, id, warn=False)
        def in_new_thread():
            thread = threading.Thread(target=request)
            thread.start()
            thread.join()
        local = threading.local()
        if has_gil():
            assert bytes_left_by(in_new_thread, 400) < 100
        print(objects_left_by(in_new_thread, 400) < 0.5)
    """
    assert run_clean(code) == ["True"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_runs_nothing_per_handle():
    code = """
        import os, sys, lifeguard
        def cost():
            calls = []
            sys.setprofile(lambda *_: calls.append(None))
            pid = os.fork()
            sys.setprofile(None)
            if pid == 0:
                os.write(1, b"%d\\n" % len(calls))
                os._exit(0)
            os.waitpid(pid, 0)
        first = lifeguard.Handle(1, id)
        cost()
        handles = [lifeguard.Handle(1, id) for _ in range(300)]
        cost()
    """
    few, many = run_clean(code)
    assert few == many


def test_a_collected_lease_scans_no_heap(monkeypatch):
    monkeypatch.delattr(gc, "get_referrers")
    with Handle(1, None) as handle:
        cycle = [handle.lease()]
        cycle.append(cycle)
        del cycle
        gc.collect()
        assert handle.leases == 0


def test_an_audit_that_has_ended_is_not_called():
    code = """
        import lifeguard
        from tests.core.test_growth import calls_made_by
        handle = lifeguard.Handle(1, None)
        cost = lambda: calls_made_by(lambda: handle.lease().release())
        cost()
        before = cost()
        with lifeguard.audit.no_leaks():
            during = cost()
        print(cost() == before < during)
    """
    assert run_clean(code) == ["True"]


def test_a_parked_sweep_costs_the_same_for_each_lease():
    def peak(count):
        scope = Scope()
        leases = [Handle(1, id, owner=scope).lease() for _ in range(count)]
        scope.close(wait=False)
        tracemalloc.start()
        leases.pop().release()
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            leases.clear()

    assert peak(2000) < 2 * peak(20)
