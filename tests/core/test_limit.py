import threading
from functools import partial

import pytest

from lifeguard import BusyError, ClosedError, Handle, Limit, guarded
from tests.callers import Call
from tests.waiting import LIMIT, in_thread, until


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (1.5, TypeError), (True, TypeError)])
def test_bad_size(n, error):
    with pytest.raises(error):
        Limit(n)


def test_admits_n_in_order_of_arrival(gone):
    def use(index):
        with handle.lease():
            order.append(index)

    limit, order = Limit(2), []
    with gone("a", lock=limit) as handle, Call(handle):
        held = handle.lease()
        waiters = []
        for index in range(5):
            waiters.append(in_thread(use, index))
            until(partial(lambda count: limit._waiting == count, index + 1))
        assert (handle.leases, order) == (2, [])
        held.release()
        for waiter in waiters:
            waiter.result(LIMIT)
    assert order == list(range(5))


def test_two_leases_on_one_thread_are_two(gone):
    limit = Limit(2)
    with gone("a", lock=limit) as handle:
        with handle.lease(), handle.lease():
            third = in_thread(lambda: handle.lease().release())
            until(lambda: limit._waiting == 1)
        third.result(LIMIT)


def test_one_call_takes_one_place(gone):
    limit = Limit(1)
    with gone("a", lock=limit) as a, gone("b", lock=limit) as b:
        assert in_thread(guarded(lambda *values: values), a, b).result(LIMIT) == ("a", "b")


def test_a_branch_shares_its_place_and_keeps_it(gone):
    limit = Limit(1)
    with gone("a", lock=limit) as handle:
        with (first := handle.lease()):
            branch = first.branch(handoff=True)
        assert in_thread(branch.__enter__).result(LIMIT) == "a"
        waiter = in_thread(lambda: handle.lease().release())
        until(lambda: limit._waiting == 1)
        branch.release()
        waiter.result(LIMIT)


def test_close_turns_the_line_away(gone):
    limit = Limit(1)
    handle = gone("a", lock=limit)
    with Call(handle):
        waiter = in_thread(handle.lease)
        until(lambda: limit._waiting == 1)
        handle.close(wait=False)
        with pytest.raises(ClosedError):
            waiter.result(LIMIT)
    assert gone == ["a"]


def test_a_destructor_may_lease_an_owner_under_the_same_limit(gone):
    def destroy(_):
        with owner.lease() as value:
            gone.append(f"used {value}")

    limit = Limit(1)
    with gone("owner", lock=limit) as owner:
        in_thread(Handle(1, destroy, owner=owner, lock=limit).close).result(LIMIT)
    assert gone == ["used owner", "owner"]


def test_a_holder_does_not_wait_for_its_own_place(gone):
    limit = Limit(1)
    with gone("a", lock=limit) as a:
        with a.lease():
            gone("b", lock=limit).close()
            assert gone == []
        until(lambda: gone == ["b"])


def test_a_holder_does_not_wait_for_a_call_on_a_handle_whose_limit_is_full(gone):
    limit = Limit(2)
    with gone("a", lock=limit) as a, a.lease():
        with Call(b := gone("b", lock=limit)):
            b.close(timeout=0)
        until(lambda: gone == ["b"])


def test_a_branch_takes_no_second_place_so_its_holder_waits_while_one_is_free(gone):
    limit = Limit(3)
    a, b = gone("a", lock=limit), gone("b", lock=limit)
    with a, (lease := a.lease()), lease.branch(), Call(b, cancellable=True):
        b.close()
        assert gone == ["b"]


def test_a_destructor_takes_a_place(gone):
    limit, inside = Limit(1), threading.Event()
    with gone("a", lock=limit) as a, Call(a):
        with pytest.raises(BusyError, match="lock of 'b' is held by thread 'caller'"):
            Handle(1, lambda _: inside.set(), name="b", lock=limit).close(timeout=0.01)
        assert not inside.is_set()
    assert inside.wait(LIMIT)


def test_holders_that_fill_it_do_not_wait_for_each_other_to_close(gone):
    def close_a_temporary():
        with handle.lease():
            both_in.wait(LIMIT)
            gone("temporary", lock=limit).close()

    limit, both_in = Limit(2), threading.Barrier(2)
    with gone("a", lock=limit) as handle:
        for each in [in_thread(close_a_temporary) for _ in range(2)]:
            each.result(LIMIT)
    until(lambda: gone.count("temporary") == 2)
