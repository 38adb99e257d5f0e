"""A loader and a destructor that keep their own count, so that no test takes the cache's word."""

import threading
from collections import Counter

import lifeguard
from tests.waiting import LIMIT, until


class Model:
    def __init__(self, store, key, version):
        self.key, self.version, self.size = key, version, store.size(key)
        self.frees = []
        self.handle = lifeguard.Handle((key, self.size, self.frees), store.free, name=str(key))

    def use(self):
        with self.handle.lease():
            assert not self.frees


class Store:
    """A key's size counts from the start of its load to the end of its destructor."""

    def __init__(self, **sizes):
        self.sizes = sizes
        self.lock = threading.RLock()
        self.used = self.peak = 0
        self.begun = Counter()
        self.models = []
        self.gates = {}  # a load waits for its key's event, if it has one
        self.broken = set()

    def size(self, key):
        return self.sizes.get(key, 1)

    def load(self, key):
        with self.lock:
            self.used += self.size(key)
            self.peak = max(self.peak, self.used)
            self.begun[key] += 1
            version = self.begun[key]
        try:
            if (gate := self.gates.get(key)) is not None:
                assert gate.wait(LIMIT)
        finally:
            model = Model(self, key, version)
            self.models.append(model)
        if key in self.broken:
            raise OSError(f"cannot read {key}")
        return model

    def free(self, value):
        _, size, frees = value
        frees.append(threading.current_thread())
        with self.lock:
            self.used -= size

    def hold(self, key):
        gate = self.gates[key] = threading.Event()
        return gate

    def cache(self, budget, **options):
        return lifeguard.Cache(self.load, budget=budget, size=self.size, **options)

    def alive(self):
        return sorted(model.key for model in self.models if not model.frees)

    def assert_all_freed_once(self):
        assert [len(model.frees) for model in self.models] == [1] * self.begun.total()
        assert self.used == 0


def use(cache, key, **options):
    with cache.lease(key, **options) as model:
        model.use()
        return model


def states(cache):
    return sorted((entry.key, entry.state) for entry in cache.stats().entries)


def until_waiting(cache, count):
    until(lambda: cache.stats().waiting == count)


def until_in_line(cache, key):
    """Until the key has been sized, and waits for room."""
    until(
        lambda: any(
            (entry.key, entry.state) == (key, "waiting") and entry.size
            for entry in cache.stats().entries
        )
    )
