"""Hooks that would never run, and numbers too large for a float."""

from fractions import Fraction
from functools import partial

import pytest

import lifeguard
from lifeguard import Cache, Handle, Limit, Slot, StatusKind


async def coroutine(*_):
    pass


def generator(*_):
    yield


async def async_generator(*_):
    yield


class AsyncCallable:
    async def __call__(self, *_):
        pass


def branch(handle, hook):
    lease = handle.lease()
    with lease:
        lease.branch(on_cancel=hook).release()


def slot_lease(handle, hook):
    with Slot(handle.share()) as slot:
        slot.lease(on_cancel=hook).release()


def slot_alease(handle, hook):
    with Slot(handle.share()) as slot:
        slot.alease(on_cancel=hook)


TAKERS_OF_HOOKS = {
    "lease": lambda handle, hook: handle.lease(on_cancel=hook).release(),
    "alease": lambda handle, hook: handle.alease(on_cancel=hook),
    "branch": branch,
    "Slot.lease": slot_lease,
    "Slot.alease": slot_alease,
    "destroy": lambda _, hook: Handle(1, hook).close(),
    "cancel": lambda _, hook: Handle(1, None, cancel=hook).close(),
    "call's cancel": lambda handle, hook: lifeguard.call(handle, id, cancel=hook),
    "submit's cancel": lambda handle, hook: lifeguard.submit(handle, id, cancel=hook).result(),
    "adopt's close": lambda _, hook: lifeguard.adopt(object, close=hook).close(),
    "a status's create": lambda _, hook: StatusKind(hook, id, id),
    "a status's destroy": lambda _, hook: StatusKind(object, hook, id),
    "a status's check": lambda _, hook: StatusKind(object, id, hook),
}


@pytest.mark.parametrize("taker", TAKERS_OF_HOOKS)
def test_a_hook_that_would_never_run_is_refused(taker):
    take = TAKERS_OF_HOOKS[taker]
    callable_ = AsyncCallable()
    with Handle(1, None) as handle:
        take(handle, lambda *_: None)
        for hook in coroutine, generator, async_generator, callable_, callable_.__call__:
            for given in hook, partial(hook):
                with pytest.raises(TypeError, match="async"):
                    take(handle, given)
        assert (handle.leases, handle.refs) == (0, 1)


def cache_lease(_handle, timeout):
    with Cache(str, budget=1) as cache:
        for _ in "miss", "hit":
            cache.lease(1, timeout=timeout).release()


def within_a_deadline(handle, seconds):
    with lifeguard.deadline(seconds) as deadline:
        lifeguard.call(handle, id)
        assert not deadline.cancelled


TAKERS_OF_SECONDS = {
    "close": lambda handle, seconds: handle.close(timeout=seconds),
    "alease": lambda handle, seconds: handle.alease(timeout=seconds),
    "call": lambda handle, seconds: lifeguard.call(handle, id, timeout=seconds),
    "submit": lambda handle, seconds: lifeguard.submit(handle, id, timeout=seconds).result(),
    "deadline": within_a_deadline,
    "Cache.lease": cache_lease,
}


@pytest.mark.parametrize("taker", TAKERS_OF_SECONDS)
@pytest.mark.parametrize(
    "huge", [10**400, Fraction(10**400, 3), 1e308], ids=["int", "Fraction", "float"]
)
def test_a_huge_timeout_is_no_limit_and_a_hugely_negative_one_is_refused(taker, huge):
    with Handle(1, None) as handle:
        with pytest.raises(ValueError, match="zero or more"):
            TAKERS_OF_SECONDS[taker](handle, -huge)
        assert not handle.closed
        TAKERS_OF_SECONDS[taker](handle, huge)


def test_a_huge_limit_admits_leases():
    with Handle(1, None, lock=Limit(10**400)) as handle, handle.lease(), handle.lease():
        assert handle.leases == 2
