"""Races with a Cache, through its public methods only."""

from contextlib import suppress
from functools import partial

import lifeguard
from lifeguard import ClosedError

from ..ledger import Resource
from ..scheduler import Queue, alone
from .parts import finish, race


def _cache(ledger, budget, *loaded, on_load=bool):
    """Each version is named by its key and the number of versions before it."""
    versions = []

    def load(key):
        on_load()
        versions.append(resource := ledger.resource(f"{key}{len(versions)}"))
        alive = [each.name for each in versions if not each.frees]
        ledger.require(len(alive) <= budget, f"over the budget: {alive}")
        ledger.events.append(f"(load {resource.name})")
        resource.handle = lifeguard.Handle(resource, Resource.destroy, name=resource.name)
        return resource

    cache = lifeguard.Cache(load, budget=budget)
    for key in loaded:
        alone(partial(_use, ledger, cache, key))
    return cache


def _use(ledger, cache, key):
    with cache.lease(key) as resource:
        ledger.require(resource.name.startswith(key), f"{resource.name} was given for {key}")
        finish(resource.handle.lease())
        ledger.events.append(f"(call on {resource.name})")
    return resource


def _require_all_room_and_close(ledger, cache):
    stats = cache.stats()
    alive = [each for each in ledger.resources.values() if not each.frees]
    ledger.require(stats.used == len(alive), f"room was lost: {stats}")
    ledger.require(not stats.waiting, f"a caller is still listed: {stats}")
    alone(cache.close)


@race
def two_misses_of_one_key(ledger):
    cache = _cache(ledger, 1)
    yield [partial(_use, ledger, cache, "a")] * 2
    ledger.require(list(ledger.resources) == ["a0"], "one key was loaded twice")
    _require_all_room_and_close(ledger, cache)


@race
def two_misses_for_the_last_room(ledger):
    cache = _cache(ledger, 1)
    yield [partial(_use, ledger, cache, key) for key in "ab"]
    _require_all_room_and_close(ledger, cache)


@race
def release_against_a_wait_for_room(ledger):
    cache = _cache(ledger, 1, "a")
    yield partial(_use, ledger, cache, "b"), cache.lease("a").release
    _require_all_room_and_close(ledger, cache)


@race
def hit_against_an_eviction_for_room(ledger):
    cache = _cache(ledger, 1, "a")
    yield [partial(_use, ledger, cache, key) for key in "ba"]
    _require_all_room_and_close(ledger, cache)


@race
def hit_against_evict(ledger):
    cache = _cache(ledger, 1, "a")
    yield partial(_use, ledger, cache, "a"), partial(cache.evict, "a")
    ledger.require_destroyed("a0")
    _require_all_room_and_close(ledger, cache)


@race
def hit_against_reload(ledger):
    cache = _cache(ledger, 2, "a")

    def reload_and_use():
        cache.reload("a")
        ledger.require(_use(ledger, cache, "a").name == "a1", "the old version outlived a reload")

    yield partial(_use, ledger, cache, "a"), reload_and_use
    ledger.require(list(ledger.resources) == ["a0", "a1"], "a reload made a lease miss")
    ledger.require_destroyed("a0")
    _require_all_room_and_close(ledger, cache)


def _against_close(ledger, cancel, *, during_load):
    loading = Queue()
    cache = _cache(ledger, 1, on_load=loading.put)

    def use():
        with suppress(ClosedError):
            _use(ledger, cache, "a")

    def close():
        if during_load:
            loading.get()
        cache.close(cancel=cancel)
        ledger.require_destroyed(*ledger.resources)
        ledger.events.append("(closed)")

    yield use, close
    ledger.require(ledger.events[-1] == "(closed)", f"{ledger.events[-1]} came after the close")


@race
def miss_against_the_caches_close(ledger):
    yield from _against_close(ledger, cancel=True, during_load=False)


@race
def load_against_the_caches_close(ledger):
    yield from _against_close(ledger, cancel=True, during_load=True)


@race
def load_against_the_caches_graceful_close(ledger):
    yield from _against_close(ledger, cancel=False, during_load=True)
