import asyncio
import threading
from types import SimpleNamespace

import pytest

from lifeguard import ClosedError, Handle, Slot, adopt
from tests.callers import Call
from tests.waiting import LIMIT, in_thread, until


def test_old_version_drains_uncancelled():
    gone = []
    first = Handle(1, gone.append)
    with Slot(first) as slot:
        with Call(slot) as call:
            assert slot.swap(Handle(2, gone.append)) is first
            with slot.lease() as value:
                assert (value, first.closed, gone) == (2, True, [])
        assert (gone, call.lease.cancelled) == ([1], False)
    assert (gone, slot.closed) == ([1, 2], True)


def test_close_cancels_versions_that_are_still_draining():
    gone = []
    slot = Slot(Handle(1, gone.append))
    with Call(slot, cancellable=True):
        slot.swap(Handle(2, gone.append))
        slot.close(timeout=LIMIT)
        assert sorted(gone) == [1, 2]
    for use in (slot.lease, slot.current):
        with pytest.raises(ClosedError, match="slot"):
            use()


def test_current_is_a_share_that_outlives_the_slot():
    gone = []
    with Slot(SimpleNamespace(handle=Handle(1, gone.append))) as slot:
        share = slot.current()
    with share, share.lease() as value:
        assert (value, gone) == (1, [])
    assert gone == [1]


def test_refused_swap_changes_nothing():
    with Handle(3, None) as closed:
        pass
    with Handle(1, None) as first, Handle(2, None) as second:
        with Slot(first) as slot:
            child = Handle(5, None, owner=first)
            for new, error in [
                (first, ValueError),
                (child, ValueError),
                (closed, ClosedError),
                (4, TypeError),
            ]:
                with pytest.raises(error):
                    slot.swap(new)
            with slot.lease() as value:
                assert value == 1
        with pytest.raises(ClosedError):
            slot.swap(second)
        assert not second.closed


def test_version_closed_behind_the_slots_back_can_be_replaced():
    with Slot(first := Handle(1, None)) as slot:
        first.close()
        with pytest.raises(ClosedError):
            slot.lease()
        slot.swap(Handle(2, None))
        assert slot.lease().value == 2


def test_value_chooses_what_a_lease_gives():
    class Value:
        def __leased__(self, lease):
            return lambda: lease.branch().value

    with Slot(Handle(value := Value(), None)) as slot, slot.lease() as view:
        slot.swap(Handle(2, None))
        assert view() is value


def test_concurrent_swaps_fail_no_lease_and_lose_no_version():
    gone, stop = set(), threading.Event()

    def request():
        while not stop.is_set():
            with slot.lease() as value:
                assert value not in gone

    def swap(values):
        for value in values:
            slot.swap(Handle(value, gone.add))

    with Slot(Handle(0, gone.add)) as slot:
        requests = [in_thread(request) for _ in range(4)]
        try:
            for swapper in [in_thread(swap, range(start, 1001, 2)) for start in (1, 2)]:
                swapper.result(LIMIT)
        finally:
            stop.set()
        for each in requests:
            each.result(LIMIT)
    assert gone == set(range(1001))


def test_version_and_its_children_are_not_destroyed_on_an_event_loop():
    threads = []

    async def main():
        def destroy(_):
            threads.append(threading.get_ident())

        async with Slot(version := Handle(1, destroy)) as slot:
            child = Handle(1, destroy, owner=version)
            with slot.lease():
                slot.swap(Handle(2, None))
            until(lambda: child.destroyed and version.destroyed)

    asyncio.run(main())
    assert threading.get_ident() not in threads


def test_a_child_made_later_is_not_destroyed_on_an_event_loop():
    threads = []

    async def main():
        async with Slot(version := Handle(1, None)) as slot:
            child = Handle(1, lambda _: threads.append(threading.get_ident()), owner=version)
            with slot.lease():
                slot.swap(Handle(2, None))
            until(lambda: child.destroyed)

    asyncio.run(main())
    assert threading.get_ident() not in threads


@pytest.mark.parametrize("end", ["swap", "close", "cancel"])
def test_a_request_finishes_on_the_version_it_began(end):
    gone = []
    with Slot(version := Handle("version", gone.append)) as slot:
        stage = Handle("stage", gone.append, owner=version)
        with slot.lease():
            if end == "swap":
                slot.swap(Handle(2, None))
            else:
                slot.close(cancel=end == "cancel")
            assert (version.closed, stage.closed) == (True, end == "cancel")
        assert gone == ["stage", "version"]


def test_cancelling_a_slots_lease_reaches_its_own_runs_only():
    with Slot(version := Handle(1, None)) as slot:
        stage = Handle(2, None, owner=version)
        with (request := slot.lease()), Call(slot) as other, Call(stage) as others_run:
            runs = [request.branch(handoff=True), stage.lease()]
            request.cancel()
            assert [run.cancelled for run in runs] == [True, True]
            assert not (other.lease.cancelled or others_run.lease.cancelled)
            for run in runs:
                run.release()


def test_a_cancel_that_outlasts_its_request_spares_the_holders_next():
    in_hook, go_on = threading.Event(), threading.Event()

    def slow_hook():
        in_hook.set()
        assert go_on.wait(LIMIT)

    with Slot(version := Handle(1, None)) as slot:
        stage = Handle(2, None, owner=version)
        with (request := slot.lease()):
            branch = request.branch(on_cancel=slow_hook, handoff=True)
            cancelling = in_thread(request.cancel)
            assert in_hook.wait(LIMIT)
        with slot.lease(), (next_run := stage.lease()):
            go_on.set()
            cancelling.result(LIMIT)
            branch.release()
            assert not next_run.cancelled


def test_a_thread_that_leases_part_of_a_version_does_not_wait_for_it():
    slot = Slot(version := Handle(1, None))
    with Handle(2, None, owner=version).lease(), Call(slot):
        slot.close(cancel=False, timeout=LIMIT)
    assert version.destroyed


def test_what_is_adopted_into_a_version_is_not_destroyed_on_an_event_loop():
    def make():
        parent = Handle(1, None)
        return parent, Handle(2, lambda _: threads.append(threading.get_ident()), owner=parent)

    async def main():
        async with Slot(version := Handle(1, None)) as slot:
            whole = adopt(make, owner=version)
            slot.swap(Handle(2, None))
            until(lambda: whole.destroyed)

    threads = []
    asyncio.run(main())
    assert threading.get_ident() not in threads


@pytest.mark.parametrize("error", [ValueError, ClosedError])
def test_a_refused_handle_does_not_become_a_version(error):
    with Handle(1, None) as first, Slot(first) as slot:
        refused = Handle(2, None, owner=first if error is ValueError else None)
        part = Handle(3, None, owner=refused)
        if error is ClosedError:
            slot.close()
        with pytest.raises(error):
            slot.swap(refused)
        with refused.lease():
            refused.close(cancel=False)
            assert part.closed  # a version would keep it open for the lease
