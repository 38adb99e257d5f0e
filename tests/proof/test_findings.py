"""Faults that were found by reading the code, or that no other check here would find again."""

import pytest

import lifeguard
from tests.children import run_clean
from tests.waiting import LIMIT, in_thread


def test_an_async_generator_that_the_collector_revives_keeps_its_lease():
    code = """
        import asyncio, gc, lifeguard

        async def rows(handle, finished):
            with handle.lease():
                try:
                    yield
                finally:
                    print("finally")
                    finished.set()

        async def main():
            handle, finished = lifeguard.Handle("destroyed", print), asyncio.Event()
            cycle = [rows(handle, finished)]
            cycle.append(cycle)
            await anext(cycle[0])
            handle.close(wait=False)
            del cycle
            gc.collect()
            await finished.wait()

        asyncio.run(main())
    """
    assert run_clean(code) == ["finally", "destroyed"]


def test_a_lease_that_a_finalizer_revives_is_held_until_it_is_dropped_again():
    code = """
        import gc, lifeguard

        class Phoenix:
            def __del__(self):
                revived.append(self.lease)

        handle, revived, phoenix = lifeguard.Handle("destroyed", print), [], Phoenix()
        phoenix.lease, phoenix.cycle = handle.lease(), phoenix
        handle.close()
        del phoenix
        gc.collect()
        print(handle.leases, revived[0].value == "destroyed")
        revived.clear()
        gc.collect()
        print(handle.leases)
    """
    assert run_clean(code) == ["1 True", "destroyed", "0"]


def test_detach_returns_the_value_though_it_frees_a_need_whose_destructor_fails():
    code = """
        import logging, sys, lifeguard

        logging.basicConfig(stream=sys.stdout)
        need = lifeguard.Handle(0, lambda value: 1 / value)
        handle = lifeguard.Handle("value", print, needs=[need])
        need.close()
        print(handle.detach(), need.destroyed)
    """
    assert run_clean(code)[-2:] == ["ZeroDivisionError: division by zero", "value True"]


def test_no_cancel_hook_runs_on_a_detached_value():
    code = """
        import lifeguard

        scope = lifeguard.Scope()
        handle = lifeguard.Handle("value", print, owner=scope, cancel=lambda _: print("hook"))
        with handle.lease():
            print(handle.detach())
            scope.close()
    """
    assert run_clean(code) == ["value"]


def test_a_callback_of_a_cancelled_task_cannot_submit_to_the_closing_pool():
    code = """
        import threading, lifeguard

        def resubmit(future):
            try:
                pool.submit(print, "ran")
            except lifeguard.ClosedError:
                print("refused")

        pool, go = lifeguard.ThreadPool(1), threading.Event()
        pool.submit(go.wait)
        pool.submit(int).add_done_callback(resubmit)
        pool.close(wait=False)
        go.set()
        pool.close()
    """
    assert run_clean(code) == ["refused"]


def test_a_busy_error_survives_a_collector_pass_that_starts_a_thread():
    """CPython 3.11 can collect inside `sys._current_frames`, which locks the list of threads."""
    code = """
        import _thread, gc, threading, lifeguard

        def start_a_thread(phase, info):
            if threading.current_thread() is threading.main_thread():
                _thread.start_new_thread(int, ())

        handle = lifeguard.Handle("destroyed", print)
        lease, end = handle.lease(handoff=True), threading.Event()
        for _ in range(8):
            threading.Thread(target=end.wait).start()
        gc.callbacks.append(start_a_thread)
        gc.set_threshold(4)
        try:
            handle.close(timeout=0)
        except lifeguard.BusyError:
            gc.callbacks.remove(start_a_thread)
            print("busy", gc.isenabled())
        end.set()
        lease.release()
    """
    assert run_clean(code, timeout=20) == ["busy True", "destroyed"]


def test_a_busy_error_survives_a_call_that_ends_while_its_stack_is_read():
    """On CPython 3.11, `f_back` can start a collector pass, and then use a frame that has gone."""
    code = """
        import contextlib, gc, threading, lifeguard

        def dive(depth):  # deep enough for the frames' memory to be unmapped on the way back
            return dive(depth - 1) if depth else (entered.set(), stop.wait())

        def call():
            with handle.lease():
                dive(500)
                unwound.set()
                closed.wait()

        def on_pass(phase, info):
            global countdown
            if phase == "start" and threading.current_thread() is not thread:
                countdown -= 1
                if countdown == 0:
                    stop.set()
                    unwound.wait()

        gc.freeze()
        for passes in range(1, 150):
            entered, stop, unwound, closed = (threading.Event() for _ in range(4))
            handle, thread = lifeguard.Handle(1, None), threading.Thread(target=call)
            thread.start()
            entered.wait()
            countdown = passes
            gc.callbacks.append(on_pass)
            gc.set_threshold(1)
            with contextlib.suppress(lifeguard.BusyError):
                handle.close(timeout=0)
            gc.set_threshold(700)
            gc.callbacks.remove(on_pass)
            stop.set(), closed.set()
            thread.join()
    """
    assert run_clean(code, env={"PYTHONFAULTHANDLER": "1"}) == []


@pytest.mark.skipif(not lifeguard.ACCELERATED, reason="a known limit of the Python twin")
def test_ctrl_c_while_a_dropped_lease_ends_frees_its_lock():
    code = """
        import itertools, sys, lifeguard

        def interrupt(frame, event, argument):
            global left
            if event == "line" and (left := left - 1) == -1:
                raise KeyboardInterrupt
            return interrupt

        sys.unraisablehook = lambda event: None
        for line in itertools.count():
            lock, left = lifeguard.Lock(), line
            handle = lifeguard.Handle("a", None, lock=lock)
            lease = handle.lease()
            handle.close()
            sys.settrace(interrupt)
            del lease
            sys.settrace(None)
            assert not (handle.leases or lock._holders()), line
            if left >= 0:
                break
        print(line > 10)
    """
    assert run_clean(code) == ["True"]


def test_ctrl_c_in_a_destructor_that_a_dropped_lease_runs_stops_no_other():
    code = """
        import sys, lifeguard

        def interrupted(value):
            raise KeyboardInterrupt

        sys.unraisablehook = lambda event: None
        scope = lifeguard.Scope()
        a, b = (lifeguard.Handle("a", destroy, owner=scope) for destroy in (print, interrupted))
        lease = a.lease()
        scope.close(wait=False)
        del lease
        print("dropped")
    """
    assert run_clean(code) == ["a", "dropped"]


def test_an_interrupted_destructor_stops_no_other_that_waited_for_the_same_lock():
    code = """
        import logging, lifeguard
        from tests.waiting import until

        def interrupted(value):
            raise KeyboardInterrupt

        logging.disable()
        lock = lifeguard.Lock()
        handles = [lifeguard.Handle("a", each, lock=lock) for each in (print, interrupted, print)]
        with lock:
            for handle in handles:
                handle.close(wait=False)
        until(lambda: all(handle.destroyed for handle in handles))
    """
    assert run_clean(code) == ["a", "a"]


def test_a_limits_block_may_end_on_another_thread():
    limit = lifeguard.Limit(1)
    in_thread(limit.__enter__).result(LIMIT)
    limit.__exit__(None, None, None)
    assert limit._holders() == []
    with pytest.raises(RuntimeError):
        limit.__exit__(None, None, None)


def test_a_guarded_call_takes_one_place_though_there_are_two():
    limit = lifeguard.Limit(2)
    with lifeguard.Handle(1, None, lock=limit) as a, lifeguard.Handle(2, None, lock=limit) as b:
        assert lifeguard.guarded(lambda *_: len(limit._holders()))(a, b) == 1


def test_a_limit_may_be_larger_than_c_can_count():
    with lifeguard.Limit(10**30):
        pass


def test_a_share_that_its_own_source_owns_can_be_detached():
    source = lifeguard.Handle("value", print, warn=False)
    share = source.share(owner=source)
    del source
    assert share.detach() == "value"


def test_a_greenlet_ends_its_own_block_of_a_limit():
    pytest.importorskip("gevent")
    code = """
        import gevent, gevent.event, lifeguard

        def block(end):
            with limit:
                end.wait()

        limit, ends = lifeguard.Limit(2), [gevent.event.Event(), gevent.event.Event()]
        first, second = (gevent.spawn(block, end) for end in ends)
        gevent.idle()
        ends[0].set()
        first.join()
        print([holder.greenlet() is second for holder in limit._holders()])
    """
    assert run_clean(code) == ["[True]"]


def test_a_refused_lease_in_a_forked_child_admits_none_of_the_parents_waiters():
    code = """
        import contextlib, os, threading, warnings, lifeguard
        from tests.waiting import until

        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        handle = lifeguard.Handle(1, None, lock=(limit := lifeguard.Limit(1)))
        with handle.lease():
            threading.Thread(target=handle.lease).start()
            until(lambda: limit._waiting)
            if os.fork() == 0:
                with contextlib.suppress(lifeguard.ForkedError):
                    handle.lease()
                handle.close(timeout=0)
                os._exit(0)
            print(os.wait()[1])
    """
    assert run_clean(code) == ["0"]


def test_two_closes_that_wait_for_one_lock_do_not_wake_each_other_for_ever():
    """The collector queues the sweeps that it wakes, so they would take turns and never nest."""
    code = """
        import gc, lifeguard
        from tests.waiting import until

        class Binding:
            def __del__(self):
                owner.close()

        lock, owner = lifeguard.Lock(), lifeguard.Scope()
        child = lifeguard.Handle("destroyed", print, owner=owner, lock=lock)
        sibling = lifeguard.Handle("", None, owner=owner)
        with lock:
            child.close(wait=False)
            with sibling.lease():
                cycle = [Binding(), sibling.lease()]
                owner.close(wait=False)
            cycle.append(cycle)
            del cycle
            gc.collect()
            print("collected")
        until(lambda: owner.destroyed)
    """
    assert run_clean(code, env={"LIFEGUARD_PURE": "1"}, timeout=LIMIT) == ["collected", "destroyed"]


def test_one_of_two_waits_that_cross_fails_though_they_began_on_the_same_tick():
    code = """
        import threading, lifeguard
        from lifeguard._core import wait
        from tests.waiting import LIMIT, in_thread

        def take_both(first, second):
            with first:
                barrier.wait()
                with second:
                    pass

        wait.monotonic = lambda: 0.0
        lifeguard._core.deadlock.Sleep.__hash__ = lambda self: 0  # as if they collided in a set
        a, b, barrier = lifeguard.Lock(), lifeguard.Lock(), threading.Barrier(2)
        threads = [in_thread(take_both, a, b), in_thread(take_both, b, a)]
        print(sorted(type(each.exception(LIMIT)).__name__ for each in threads))
    """
    assert run_clean(code) == ["['BusyError', 'NoneType']"]


def test_a_fork_while_a_cache_looks_for_room_leaves_no_lock_held():
    """On Python 3.11, `functools.cached_property` has one lock for all the objects of a class."""
    code = """
        import os, signal, threading, warnings, lifeguard
        from lifeguard._serving.cache import room
        from tests.waiting import in_thread

        def stall(holders):
            room.waits_of = waits_of
            stalled.set()
            forked.wait()
            return waits_of(holders)

        def ask_for_too_much():
            with lifeguard.Cache(str, budget=1) as cache, cache.lease("a"):
                try:
                    cache.lease("b")
                except lifeguard.BusyError:
                    return 0

        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        stalled, forked = threading.Event(), threading.Event()
        waits_of, room.waits_of = room.waits_of, stall
        asker = in_thread(ask_for_too_much)
        stalled.wait()
        if os.fork() == 0:
            signal.alarm(10)
            os._exit(ask_for_too_much())
        forked.set()
        print(os.wait()[1], asker.result())
    """
    assert run_clean(code) == ["0 0"]
