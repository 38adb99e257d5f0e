import asyncio
import sys
import threading

import pytest

from lifeguard import BusyError, ClosedError, DestroyError, Handle, Scope
from lifeguard._core import failures
from lifeguard._platform.stdlib import has_gil
from lifeguard._platform.waiter import Waiter
from tests.callers import Call
from tests.children import run_clean
from tests.waiting import LIMIT, in_thread, until


def fail(value):
    raise KeyError(value)


def test_tree_goes_newest_first(gone):
    with Scope() as scope:
        a = gone("a", owner=scope)
        gone("b", owner=scope)
        gone_last_made = gone("c", owner=a)
    assert gone_last_made.destroyed
    assert gone == ["c", "b", "a"]


def test_closing_a_need_leaves_its_dependant_open(gone):
    need = gone("need")
    with gone("user", needs=[need]) as user, Call(user) as call:
        need.close()
        assert (need.closed, need.destroyed, need.refs, user.closed) == (True, False, 1, False)
        assert not call.lease.cancelled
    assert gone == ["user", "need"]


def test_freed_needs_take_their_place_in_the_order(gone):
    with Scope() as scope:
        gone("a", owner=scope)
        with gone("need") as need:
            gone("b", owner=scope, needs=[need])
    assert gone == ["b", "need", "a"]


def test_close_cancels_then_destroys_on_its_own_thread():
    threads = []
    handle = Handle(1, lambda _: threads.append(threading.current_thread()))
    with Call(handle, cancellable=True) as call:
        handle.close()
        assert call.lease.cancelled
        assert threads == [threading.current_thread()]


def test_concurrent_closers_all_wait(gone):
    handle = gone("a")
    with Call(handle) as call:
        closers = [in_thread(lambda: (handle.close(cancel=False), gone[:])) for _ in range(4)]
        until(lambda: handle.closed)
        assert not any(closer.done() for closer in closers)
    assert [closer.result(LIMIT)[1] for closer in closers] == [["a"]] * 4
    assert not call.lease.cancelled


def test_a_close_waits_for_what_it_passed_over_and_another_close_freed(gone, monkeypatch):
    """Owners that are newer than their children are passed over, and come back by their edges."""

    def hold_up_the_second(_):
        second.append(in_thread(root.close))
        assert asleep.wait(LIMIT)

    def destroy_root(value):
        root_is_going.set()
        until(lambda: second[0].done() or len(sleeps) > 1)
        fail(value)

    def oversleep(waiter, seconds):
        sleeps.append(None)
        asleep.set()
        assert root_is_going.wait(LIMIT)
        sleep(waiter, seconds)

    second, sleeps, asleep, root_is_going = [], [], threading.Event(), threading.Event()
    sleep = Waiter.sleep
    monkeypatch.setattr(Waiter, "sleep", oversleep)
    leaf = gone("leaf")
    with Handle(1, hold_up_the_second, owner=leaf):
        middle, root = gone("middle"), Handle(1, destroy_root)
        leaf.transfer(to=middle)
        middle.transfer(to=root)
        with pytest.raises(DestroyError):
            root.close()
    assert isinstance(second[0].exception(LIMIT), DestroyError)


def test_last_lease_out_destroys_the_whole_tree(gone):
    with Scope() as scope:
        older = gone("older", owner=scope)
        gone("newer", owner=scope)
        with Call(older):
            scope.close(wait=False)
            assert gone == []
        assert gone == ["newer", "older"]


def test_timeout_says_who_is_busy_and_where(gone):
    owner = gone("owner")
    with Call(gone("child", owner=owner)), pytest.raises(BusyError) as raised:
        owner.close(timeout=0.01)
    # With no GIL, only the innermost frame is shown.
    where = "in stay_in_the_call" if has_gil() else "File "
    for part in ["'owner'", "'child' is leased by thread 'caller'", where]:
        assert part in str(raised.value)
    assert gone == ["child", "owner"]


def test_holder_does_not_wait_for_itself(gone):
    owner = gone("owner")
    with gone("child", owner=owner).lease():
        owner.close()
        assert gone == []
    assert gone == ["child", "owner"]


def test_destructor_may_close_its_owner(gone):
    owner = gone("owner")
    Handle(1, lambda _: (owner.close(), gone.append("child")), owner=owner).close()
    assert gone == ["child", "owner"]


def test_failing_destructors_do_not_stop_the_rest(gone):
    scope = Scope()
    gone("a", owner=scope)
    failing = [Handle(value, fail, owner=scope, name=f"bad{value}") for value in (1, 2)]
    with pytest.raises(DestroyError, match="'bad2'") as raised:
        scope.close()
    assert [error.args for error in raised.value.errors] == [(2,), (1,)]
    assert gone == ["a"]
    assert all(handle.destroyed for handle in failing)
    scope.close()


@pytest.mark.parametrize("place", [None, "off-loop"])
def test_keyboard_interrupt_in_a_destructor_is_raised_after_the_rest(place, gone):
    def interrupt(_):
        raise KeyboardInterrupt

    scope = Scope()
    gone("a", owner=scope)
    for value in range(3):
        Handle(value, interrupt, owner=scope, destroy_on=place)
    with pytest.raises(KeyboardInterrupt):
        scope.close()
    assert gone == ["a"]


def test_failure_with_nobody_waiting_is_logged(caplog):
    handle = Handle(1, fail, name="bad")
    with Call(handle):
        handle.close(wait=False)
    assert [(r.name, r.message) for r in caplog.records] == [
        ("lifeguard", "the destructor of 'bad' failed")
    ]


def test_failure_goes_to_a_waiting_close_whoever_ran_the_destructor(caplog):
    handle = Handle(1, fail)
    with Call(handle) as call:
        handle.close(wait=False, cancel=False)
        releaser = in_thread(lambda: (until(lambda: call.lease.cancelled), call.stop.set()))
        with pytest.raises(DestroyError):
            handle.close()
    releaser.result(LIMIT)
    assert caplog.records == []


def test_destructor_may_lease_only_what_it_depends_on(gone):
    def destroy(_):
        with scope.lease(), need.lease() as value:
            gone.append(f"used {value}")
        with pytest.raises(ClosedError):
            sibling.lease()

    with Scope() as scope:
        need, sibling = gone("need", owner=scope), gone("sibling", owner=scope)
        Handle(1, destroy, owner=scope, needs=[need])
    assert gone == ["used need", "sibling", "need"]


@pytest.mark.parametrize("wait", [True, False])
def test_cancel_hook_is_repeated_until_the_call_ends(wait, gone):
    def hook(value):
        gone.append(f"cancel {value}")
        if len(gone) == 3:
            call.stop.set()

    db = gone("db", cancel=hook)
    query = gone("query", owner=db)
    call = Call(query)
    db.close(wait=wait)
    until(lambda: db.destroyed)
    assert gone[:3] == ["cancel db"] * 3
    assert gone[-2:] == ["query", "db"]


@pytest.mark.parametrize("wait", [True, False])
def test_last_lease_out_finishes_a_close_whose_cancel_hook_exits(wait, gone):
    handle = gone("a", cancel=sys.exit)
    with Call(handle), pytest.raises(SystemExit):
        handle.close(wait=wait)
    assert gone == ["a"]


def test_cancel_hook_is_spared_while_an_open_handle_reaches_it(gone):
    hooks = []
    db = gone("db", cancel=hooks.append)
    share = db.share()
    with Call(db):
        db.cancel()
        with pytest.raises(BusyError):
            db.close(timeout=0.01)
        assert hooks == []
        share.close()
        until(lambda: hooks)


def test_cancel_hook_needs_a_call_in_flight(gone):
    gone("db", cancel=gone.append).close()
    assert gone == ["db"]


def test_cancel_hook_never_overlaps_the_destructor(gone):
    def hook(_):
        call.finish()
        db.close()
        gone.append("hook over")

    db = gone("db", cancel=hook)
    call = Call(db)
    db.close(wait=False)
    assert gone == ["hook over", "db"]


def test_chain_of_100_000_owners():
    code = """
        import lifeguard
        gone = []
        chain = [lifeguard.Handle(0, gone.append)]
        for i in range(1, 100_000):
            chain.append(lifeguard.Handle(i, gone.append, owner=chain[-1]))
        chain[0].close()
        del chain
        print(gone == list(range(100_000))[::-1])
    """
    assert run_clean(code, timeout=200) == ["True"]  # the twin needs a minute under QEMU


def test_aclose_waits_for_another_task_without_blocking_the_loop():
    threads = []

    async def main():
        async def call():
            with handle.lease(on_cancel=lambda: loop.call_soon_threadsafe(cancelled.set)):
                await cancelled.wait()
                assert threads == []

        loop, cancelled = asyncio.get_running_loop(), asyncio.Event()
        async with Handle(1, lambda _: threads.append(threading.current_thread())) as handle:
            task = asyncio.create_task(call())
            await asyncio.sleep(0)
        assert handle.destroyed
        await task

    asyncio.run(main())
    assert threads != [threading.current_thread()]


def test_close_judges_by_thread_and_aclose_by_task(gone):
    async def main():
        async def other_task():
            handle.close()
            with pytest.raises(BusyError, match="task 'holder'"):
                await handle.aclose(timeout=0)

        asyncio.current_task().set_name("holder")
        handle = gone("a")
        with handle.lease():
            await handle.aclose()
            await asyncio.create_task(other_task())
        until(lambda: gone == ["a"])

    asyncio.run(main())


def test_cancelled_aclose_still_finishes_and_logs(caplog):
    async def main():
        task = asyncio.create_task(handle.aclose())
        await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    handle = Handle(1, fail)
    with Call(handle):
        asyncio.run(main())
    until(lambda: "KeyError" in caplog.text)
    assert handle.destroyed


def test_off_loop_destructor_leaves_only_a_running_loop():
    threads = []

    def close_one():
        handle = Handle(1, lambda _: threads.append(threading.get_ident()), destroy_on="off-loop")
        with handle.lease():
            handle.close()
        until(lambda: handle.destroyed)

    async def on_loop():
        close_one()

    close_one()
    asyncio.run(on_loop())
    assert [ident == threading.get_ident() for ident in threads] == [True, False]


def test_one_closers_interrupt_is_not_raised_in_another():
    def interrupted(_):
        others.append(in_thread(handle.close))
        until(lambda: failures.awaited)
        raise KeyboardInterrupt

    handle, others = Handle(1, interrupted), []
    with pytest.raises(KeyboardInterrupt):
        handle.close()
    assert others[0].exception(LIMIT) is None


def test_each_of_many_destructors_may_close_their_owner(gone):
    def destroy(value):
        scope.close()
        gone.append(value)

    scope = Scope()
    for number in range(300):
        Handle(number, destroy, owner=scope)
    scope.close()
    assert gone == list(reversed(range(300)))
    assert scope.destroyed


def test_the_message_of_nested_closes_grows_by_a_name_at_each_level():
    handle = Handle(1, lambda _: {}["it's"])
    for _ in range(16):
        handle = Handle(handle, Handle.close)
    with pytest.raises(DestroyError, match=r"""KeyError\("it's"\)$""") as caught:
        handle.close()
    assert len(str(caught.value)) < 16 * 50
