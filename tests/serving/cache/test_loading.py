"""Hits, misses and loads."""

import asyncio
import copy
import gc
import math
import threading
import weakref

import pytest

import lifeguard
from lifeguard import BusyError, Cache, CallCancelledError, ClosedError, DeadlineError, Handle
from tests.serving.cache.store import states, until_waiting, use
from tests.waiting import LIMIT, in_thread, until


def test_a_lease_gives_what_load_returned_and_the_second_is_a_hit(store):
    with store.cache(5) as cache:
        lease = cache.lease("big")
        assert isinstance(lease, lifeguard.Lease)
        assert lease.value is use(cache, "big") is store.models[0]
        stats = cache.stats()
        assert (stats.budget, stats.used, stats.hits, stats.misses) == (5, 2, 1, 1)
        assert (stats.loads, stats.evictions, stats.waiting) == (1, 0, 0)
        [entry] = stats.entries
        assert (entry.key, entry.state, entry.size, entry.leases) == ("big", "ready", 2, 1)
        until(lambda: cache.stats().entries[0].age > 0)  # Windows' clock may tick every 16 ms
        assert cache.stats().entries[0].idle == 0
        lease.release()


@pytest.mark.parametrize("key", [None, 0, (), ("a", 1), frozenset([1]), math.nan, object(), int])
def test_a_key_is_any_hashable_value(key):
    with Cache(lambda key: [key], budget=1) as cache:
        with cache.lease(key) as first, cache.lease(key) as second:
            assert first is second and first[0] is key
        assert cache.evict(key)


@pytest.mark.parametrize("result", [0, False, "", [], len])
def test_a_result_need_not_have_a_handle(result):
    with Cache(lambda key: result, budget=1) as cache, cache.lease("a") as value:
        assert value is result


def test_a_plain_result_is_let_go_of_before_the_next_load():
    class Weights:
        pass

    alive = weakref.WeakSet()

    def load(key):
        assert not alive
        alive.add(weights := Weights())
        return weights

    with Cache(load, budget=1) as cache:
        for key in range(30):
            cache.lease(key).release()
    assert not alive


def test_what_load_made_is_owned_as_by_adopt():
    freed = []
    with Cache(lambda key: [Handle(key + part, freed.append) for part in "12"], budget=1) as cache:
        cache.lease("a").release()
        cache.lease("b").release()
        assert freed == ["a2", "a1"]


def test_a_result_with_an_owner_of_its_own_is_closed_and_counted_all_the_same():
    freed = []
    with (
        lifeguard.Scope() as device,
        Cache(lambda key: Handle(key, freed.append, owner=device), budget=1) as cache,
    ):
        with cache.lease("a") as handle:
            share = handle.share()
        cache.evict("a")
        assert handle.closed and cache.stats().used == 1
        other = in_thread(lambda: cache.lease("b").release())
        until_waiting(cache, 1)
        share.close()
        other.result(LIMIT)
        assert freed == ["a"]
        cache.close()
        assert freed == ["a", "b"]


def test_an_entry_that_its_user_closes_is_loaded_again(store):
    with store.cache(1) as cache:
        use(cache, "a").handle.close()
        assert use(cache, "a").version == 2


def test_one_load_serves_everyone_and_delays_no_hit(store):
    gate = store.hold("a")
    with store.cache(2) as cache:
        use(cache, "b")
        callers = [in_thread(use, cache, "a") for _ in range(8)]
        until_waiting(cache, 8)
        use(cache, "b", timeout=0)
        gate.set()
        assert {caller.result(LIMIT).version for caller in callers} == {1}


def test_a_load_runs_on_another_thread_under_no_callers_deadline():
    def load(key):
        with lifeguard.deadline(None) as request:
            return threading.get_ident(), request.remaining

    with Cache(load, budget=1) as cache, lifeguard.deadline(LIMIT), cache.lease("a") as seen:
        assert seen[0] != threading.get_ident() and seen[1] is None


def test_a_timeout_is_for_one_caller_alone(store):
    gate = store.hold("a")
    with store.cache(1) as cache:
        patient = in_thread(use, cache, "a")
        until(lambda: store.begun["a"])
        with pytest.raises(DeadlineError, match="the wait for the load of 'a'"):
            cache.lease("a", timeout=0.01)
        with pytest.raises(DeadlineError), lifeguard.deadline(0.01):
            cache.lease("a")
        gate.set()
        assert patient.result(LIMIT).version == 1


def test_cancelling_a_deadline_ends_its_wait_and_refuses_misses_but_not_hits(store):
    gate, request = store.hold("a"), lifeguard.deadline(None)

    def ask():
        with request:
            with pytest.raises(CallCancelledError):
                cache.lease("a")
            use(cache, "b")
            with pytest.raises(CallCancelledError):
                cache.lease("c")

    with store.cache(3) as cache:
        use(cache, "b")
        caller = in_thread(ask)
        until_waiting(cache, 1)
        request.cancel()
        caller.result(LIMIT)
        gate.set()
    assert not store.begun["c"]


def test_a_load_that_nobody_waits_for_becomes_an_idle_entry(store):
    gate = store.hold("a")
    with store.cache(1) as cache:
        with pytest.raises(DeadlineError):
            cache.lease("a", timeout=0)
        gate.set()
        until(lambda: states(cache) == [("a", "ready")])
        assert use(cache, "a").version == 1
        use(cache, "b")
        assert store.alive() == ["b"]


def test_a_failed_load_reaches_each_waiter_and_is_forgotten(store):
    gate = store.hold("a")
    store.broken.add("a")
    with store.cache(1) as cache:
        callers = [in_thread(use, cache, "a") for _ in range(4)]
        until_waiting(cache, 4)
        gate.set()
        assert all(isinstance(caller.exception(LIMIT), OSError) for caller in callers)
        assert store.used == cache.stats().used == 0 and not states(cache)
        store.broken.clear()
        use(cache, "a")


def test_the_error_of_a_load_keeps_none_of_its_memory():
    class Weights:
        pass

    alive = weakref.WeakSet()

    def read():
        weights = Weights()
        alive.add(weights)
        raise OSError("truncated")

    def load(key):
        try:
            read()
        except OSError as error:
            raise LookupError(key) from error

    with Cache(load, budget=1) as cache, pytest.raises(LookupError) as caught:
        cache.lease("a")
    assert not alive and caught.value.__cause__


def test_a_failed_load_does_not_close_a_generator_that_its_error_came_through():
    def errors():
        while True:
            try:
                raise OSError("truncated")
            except OSError as error:
                yield error

    def load(key):
        raise next(source)

    source = errors()
    with Cache(load, budget=1) as cache:
        for _ in range(2):
            with pytest.raises(OSError):
                cache.lease("a")


@pytest.mark.parametrize("key", [bytes(10**6), "a" * 10**6, (1, bytes(10**6))], ids=type)
def test_a_long_key_is_named_briefly(key):
    with Cache(id, budget=1, size=lambda key: -1) as cache, pytest.raises(ValueError) as caught:
        cache.lease(key)
    assert len(str(caught.value)) < 300


def test_a_failure_that_nobody_hears_is_logged(store, caplog):
    gate = store.hold("a")
    store.broken.add("a")
    with store.cache(1) as cache:
        with pytest.raises(DeadlineError):
            cache.lease("a", timeout=0)
        gate.set()
        until(lambda: "cannot read a" in caplog.text)


def test_a_load_may_lease_another_key():
    def load(key):
        if key == 0:
            return 1
        with cache.lease(key - 1) as previous:
            return previous * key

    with Cache(load, budget=6) as cache, cache.lease(5) as value:
        assert value == 120


@pytest.mark.parametrize(
    "asks, budget, message",
    [
        ({"a": "a"}, 5, "cannot end"),
        ({"a": "b", "b": "c", "c": "a"}, 5, "cannot end"),
        ({"a": "b"}, 1, "no room for 'b'"),
        ({"a": "b", "b": "c"}, 2, "no room for 'c'"),
    ],
)
def test_a_load_that_could_only_wait_for_itself_fails(asks, budget, message):
    with Cache(lambda key: cache.lease(asks[key]).value, budget=budget) as cache:
        with pytest.raises(BusyError, match=message):
            cache.lease("a", timeout=LIMIT)
        assert cache.stats().used == 0


def test_a_size_that_asks_for_its_key_fails_and_so_does_a_load_that_reloads_it():
    with Cache(str, budget=2, size=lambda key: cache.lease(key)) as cache, pytest.raises(BusyError):
        cache.lease("a", timeout=LIMIT)
    with Cache(lambda key: cache.reload(key), budget=2) as cache, pytest.raises(BusyError):
        cache.lease("a", timeout=LIMIT)


async def coroutine(key):
    pass


@pytest.mark.parametrize(
    "options, error",
    [
        ({"budget": -1}, ValueError),
        ({"budget": math.nan}, ValueError),
        ({"budget": "1G"}, TypeError),
        ({"budget": None}, TypeError),
        ({"size": 1}, TypeError),
        ({"idle": -1}, ValueError),
        ({"idle": "1"}, TypeError),
        ({"load": None}, TypeError),
        ({"load": coroutine}, TypeError),
        ({"name": 1}, TypeError),
        ({"owner": 1}, TypeError),
    ],
)
def test_a_bad_argument_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        Cache(**{"load": str, "budget": 1} | options)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"size": lambda key: -1}, ValueError, r"size\('a'\)"),
        ({"size": lambda key: math.nan}, ValueError, r"size\('a'\)"),
        ({"size": lambda key: math.inf}, ValueError, r"size\('a'\)"),
        ({"size": lambda key: None}, TypeError, r"size\('a'\)"),
        ({"size": lambda key: 1 / 0}, ZeroDivisionError, "zero"),
        ({"size": lambda key: 3}, ValueError, "'a' has size 3, which is over the budget of 2"),
        ({"idle": lambda key: -1}, ValueError, r"idle\('a'\)"),
        ({"load": lambda key: None}, ValueError, r"load\('a'\) returned None"),
        ({"load": lambda key: asyncio.sleep(0)}, TypeError, r"load\('a'\) returned a coroutine"),
    ],
)
def test_a_bad_answer_about_a_key_reaches_the_caller_and_costs_nothing(options, error, message):
    with Cache(**{"load": str, "budget": 2} | options) as cache:
        for _ in range(3):
            with pytest.raises(error, match=message):
                cache.lease("a", timeout=LIMIT)
        until(lambda: not states(cache))
        assert cache.stats().used == 0


def test_a_load_that_returns_a_closed_handle_fails():
    with Handle(1, None) as closed:
        pass
    with Cache(lambda key: closed, budget=1) as cache, pytest.raises(ClosedError, match="load"):
        cache.lease("a")


def test_bad_keys_and_timeouts_are_refused_on_a_hit_too():
    with Cache(str, budget=1) as cache:
        cache.lease("a").release()
        for method in cache.lease, cache.reload, cache.evict:
            with pytest.raises(TypeError, match="unhashable"):
                method([])
        for timeout, error in (-1, ValueError), (math.nan, ValueError), ("1", TypeError):
            for method in cache.lease, cache.alease:
                with pytest.raises(error, match="timeout"):
                    method("a", timeout=timeout)
        with pytest.raises(TypeError, match="cannot be copied"):
            copy.copy(cache)


def test_sizes_add_up_without_rounding_errors():
    with Cache(str, budget=0.3, size=lambda key: 0.1) as cache:
        for key in "abc":
            cache.lease(key).release()
        assert (cache.stats().used, cache.stats().evictions) == (0.3, 0)


def test_keys_that_are_used_once_are_let_go_of():
    class Key:
        pass

    alive = weakref.WeakSet()

    def is_bounded():
        gc.collect()
        return len(alive) <= 3

    with Cache(id, budget=2) as cache:
        for _ in range(100):
            alive.add(key := Key())
            cache.lease(key).release()
        until(is_bounded)


def test_a_result_that_its_own_owner_closes_counts_until_it_is_destroyed():
    device, freed = lifeguard.Scope(), []
    with Cache(lambda key: Handle(key, freed.append, owner=device), budget=1) as cache:
        with cache.lease("a") as handle:
            share = handle.share()
        device.close()
        cache.evict("a")
        assert (freed, cache.stats().used) == ([], 1)
        share.close()
        assert (freed, cache.stats().used) == (["a"], 0)


def test_a_share_with_an_owner_of_its_own_gives_its_room_back():
    with (
        Handle("base", None) as base,
        lifeguard.Scope() as device,
        Cache(lambda _: base.share(owner=device), budget=1) as cache,
    ):
        cache.lease("a").release()
        cache.evict("a")
        assert cache.stats().used == 0


class array:
    """reprlib takes it for the standard library's."""


class Forged:
    def __repr__(self):
        return "Key(model\nERROR \x1b[31m)"


class Unprintable:
    def __repr__(self):
        raise RuntimeError


@pytest.mark.parametrize("key", [10**5000, array(), Forged(), (Forged(),), Unprintable()], ids=type)
def test_any_key_is_named_on_one_printable_line(key):
    with Cache(lambda key: [], budget=1) as cache, cache.lease(key):
        with pytest.raises(BusyError) as caught:
            cache.lease("other")
        assert str(caught.value).isprintable() and len(str(caught.value)) < 600


def test_a_key_is_never_hashed_compared_or_printed_under_the_lock():
    class Key:
        def __init__(self, number):
            self.number = number

        def __hash__(self):
            return note(0)

        def __eq__(self, other):
            return note(self.number == other.number)

        def __repr__(self):
            return note("key")

    def note(result):
        locked.append(cache._table.is_locked_here())
        return result

    locked = []
    with Cache(id, budget=2, size=lambda key: note(1)) as cache:
        for number in 1, 2, 3, 1, 4, 1:
            cache.lease(Key(number)).release()
        cache.reload(Key(1))
    assert locked and not any(locked)


@pytest.mark.parametrize("method", ["__eq__", "__len__"])
def test_a_result_may_be_a_handle_that_is_unhashable_or_false(method):
    kind = type("Odd", (Handle,), {method: lambda *_: 0})
    with Cache(lambda key: kind(1, id), budget=1) as cache:
        with cache.lease("a") as first:
            pass
        first.close()
        with cache.lease("a") as second:
            assert not second.closed


@pytest.mark.parametrize("members", [None, 3, ["text"]])
def test_an_error_with_an_attribute_called_exceptions_gives_its_room_back(members):
    def load(key):
        if key == "bad":
            raise type("LoadError", (LookupError,), {"exceptions": members})
        return key

    with Cache(load, budget=1) as cache:
        with pytest.raises(LookupError):
            cache.lease("bad")
        cache.lease("good", timeout=LIMIT).release()


def test_a_number_too_large_for_a_float_counts_as_infinite():
    huge = 10**400
    with Cache(str, budget=huge, idle=huge) as cache, cache.lease("a", timeout=huge):
        assert cache.stats().budget == math.inf
    with pytest.raises(ValueError, match="budget"):
        Cache(str, budget=-huge)
    with (
        Cache(str, budget=1, size=lambda key: huge) as cache,
        pytest.raises(ValueError, match=r"size\('a'\)"),
    ):
        cache.lease("a")


def test_a_load_that_keeps_a_lease_on_another_entry_is_refused():
    with Cache(lambda key: [cache.lease("base")] if key == "top" else [], budget=4) as cache:
        with pytest.raises(ValueError, match=r"kept its lease on 'base'.*share"):
            cache.lease("top")
        assert [(entry.key, entry.leases) for entry in cache.stats().entries] == [("base", 0)]


def test_a_cycle_is_found_through_an_event_loop_that_a_load_runs():
    async def ask(key):
        async with cache.alease(key):
            pass

    with Cache(lambda key: asyncio.run(ask(key)), budget=2) as cache, pytest.raises(BusyError):
        cache.lease("a", timeout=LIMIT)


def test_a_result_with_an_owner_of_its_own_may_need_what_load_made():
    def load(key):
        part = Handle("part", freed.append, warn=False)
        return Handle("top", freed.append, owner=device, needs=[part])

    freed = []
    with lifeguard.Scope() as device, Cache(load, budget=1) as cache:
        cache.lease("a").release()
        cache.evict("a")
        assert (freed, cache.stats().used) == (["top", "part"], 0)


def test_an_owners_lock_covers_what_load_made_and_not_the_caches_leases():
    with (
        Handle("db", None, lock=lifeguard.Lock()) as db,
        Cache(lambda key: Handle(key, id), budget=2, owner=db) as cache,
        db.lease(),
        cache.lease("a", timeout=LIMIT) as statement,
    ):
        in_thread(lambda: cache.lease("a").release()).result(LIMIT)

        async def call():
            async with statement.alease(timeout=0.01):
                pass

        assert isinstance(in_thread(asyncio.run, call()).exception(LIMIT), DeadlineError)


def test_a_call_on_the_cache_itself_is_refused():
    with Cache(str, budget=1) as cache, pytest.raises(TypeError, match=r"cache\.lease\(key\)"):
        lifeguard.call(cache, print)
