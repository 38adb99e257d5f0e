import asyncio
import contextlib
import ctypes
import gc
import logging
import threading
import warnings
import weakref

import pytest

from lifeguard import Handle, Lock, Scope
from tests.callers import Call
from tests.children import run_clean
from tests.waiting import LIMIT, in_thread, until


def make_garbage(*objects):
    cycle = [*objects]
    cycle.append(cycle)


@pytest.mark.lifeguard(allow=["dropped"])
def test_dropping_destroys_and_warns_at_the_users_line(gone):
    with pytest.warns(ResourceWarning, match="'dropped'") as caught:
        gone("dropped")
    assert gone == ["dropped"]
    assert caught[0].filename == __file__


@pytest.mark.lifeguard(allow=["dropped"])
def test_no_warning_with_nothing_to_free(gone):
    with warnings.catch_warnings(record=True, action="always") as caught:
        gone("a", warn=False)
        Handle(1, None, name="dropped")
        Scope("dropped")
    assert (gone, caught) == (["a"], [])


def test_children_of_a_dropped_handle_keep_working(gone):
    with gone("top") as top:
        child = gone("child", owner=gone("middle", owner=top, warn=False))
        with child.lease() as value:
            assert (value, gone) == ("child", [])
    assert gone == ["child", "middle", "top"]


def test_only_a_scope_keeps_its_children(gone):
    with Scope() as scope, gone("owner") as owner:
        gone("kept", owner=scope, warn=False)
        gone("not kept", owner=owner, warn=False)
        assert gone == ["not kept"]


def test_scope_lets_go_of_closed_children(gone):
    with Scope() as scope:
        child = weakref.ref(gone("a", owner=scope))
        child().close()
        assert (scope.refs, child()) == (1, None)


def test_lease_keeps_its_handle(gone):
    with gone("a", warn=False).lease():
        gc.collect()
        assert gone == []
    assert gone == ["a"]


@pytest.mark.parametrize("step", [1, -1])
def test_edges_order_a_garbage_cycle(step, gone):
    a = gone("a", warn=False)
    b = gone("b", owner=a, warn=False)
    make_garbage(*[a, b, gone("c", needs=[b], warn=False)][::step])
    del a, b
    gc.collect()
    assert gone == ["c", "b", "a"]


def test_warnings_as_errors_do_not_stop_a_pass():
    code = """
        import gc, sys, warnings, lifeguard
        warnings.simplefilter("error")
        gone, errors = [], []
        sys.unraisablehook = lambda failure: errors.append(failure.exc_type)
        cycle = [lifeguard.Handle(index, gone.append) for index in range(3000)]
        cycle.append(cycle)
        del cycle
        gc.collect()
        print(len(gone), errors.count(ResourceWarning))
    """
    assert run_clean(code) == ["3000 3000"]


def test_long_chain_of_drops_does_not_nest(gone):
    handle = None
    for index in range(3000):
        handle, previous = Handle(index, gone.append, warn=False), handle
        handle.keep("source", [previous])
    del handle, previous
    assert gone == list(range(3000))[::-1]


def test_collected_lease_with_a_hook_frees_its_lock_and_finishes_a_close(gone):
    handle = gone("a", lock=Lock())
    lease = handle.lease(on_cancel=print)
    handle.close(cancel=False)
    make_garbage(lease)
    del lease
    gc.collect()
    assert gone == ["a"]


def test_abandoned_task_gives_up_a_locked_lease(gone):
    async def call():
        with handle.lease():
            await asyncio.Event().wait()

    with gone("a", lock=Lock()) as handle, contextlib.closing(asyncio.new_event_loop()) as loop:
        task = loop.create_task(call())
        loop.run_until_complete(asyncio.sleep(0))
        assert handle.leases == 1
        del task
        gc.collect()
        assert handle.leases == 0


def test_finally_of_a_collected_generator_sees_a_live_resource(gone):
    def generator(lease):
        try:
            yield
        finally:
            gone.append("finally")

    suspended = generator(gone("a", warn=False).lease())
    next(suspended)
    make_garbage(suspended)
    del suspended
    gc.collect()
    assert gone == ["finally", "a"]


def test_close_in_a_finalizer_neither_warns_nor_waits(gone):
    class Wrapper:
        def __init__(self, handle):
            self.handle = handle

        def __del__(self):
            self.handle.close()

    busy = gone("busy")
    with Call(busy):
        make_garbage(Wrapper(gone("idle")), Wrapper(busy))
        gc.collect()
        assert gone == ["idle"]
    assert gone == ["idle", "busy"]


def test_errno_survives_a_destructor():
    ctypes.set_errno(2)
    Handle(9, ctypes.set_errno, warn=False)
    assert ctypes.get_errno() == 2
    handle = Handle(9, ctypes.set_errno)
    with handle.lease():
        handle.close()
    assert ctypes.get_errno() == 2


def test_failure_in_the_collector_is_logged_without_waiting_for_logging(caplog):
    def hold_the_handler():
        with caplog.handler.lock:
            held.set()
            assert finish.wait(LIMIT)

    held, finish = threading.Event(), threading.Event()
    holder = in_thread(hold_the_handler)
    assert held.wait(LIMIT)
    Handle(1, lambda _: 1 / 0, warn=False)
    finish.set()
    holder.result(LIMIT)
    until(lambda: "ZeroDivisionError" in caplog.text)
    assert caplog.records[0].levelno == logging.ERROR


@pytest.mark.parametrize("callback", ["pass", "gc.callbacks.append(lambda *_: None)"])
def test_collector_callbacks_do_not_swallow_ctrl_c(callback):
    code = f"""
        import gc, os, signal, sys, weakref, lifeguard
        {callback}
        sys.unraisablehook = lambda _: None
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        ballast = [[] for _ in range(300_000)]
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                gc.collect()
            print("swallowed")
        except KeyboardInterrupt:
            print("raised")
    """
    # The second case is the control: a Python callback does swallow it.
    assert run_clean(code) == ["raised" if callback == "pass" else "swallowed"]


def test_ctrl_c_as_a_dropped_scope_lets_its_children_go_strands_none():
    code = """
        import sys, lifeguard
        from lifeguard._core.node import ScopeNode

        def interrupt_once(node):
            del ScopeNode.children
            raise KeyboardInterrupt

        scope, gone = lifeguard.Scope(), []
        for number in range(3):
            lifeguard.Handle(number, gone.append, owner=scope, warn=False)
        ScopeNode.children, sys.unraisablehook = interrupt_once, id
        try:
            del scope
            sum(range(9))
        except KeyboardInterrupt:
            pass
        print(sorted(gone))
    """
    assert run_clean(code) == ["[0, 1, 2]"]
