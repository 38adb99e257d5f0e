"""Threads and tasks at random on one cache; then finalizers, signals and Ctrl-C on top."""

import asyncio
import random
import sys
import time
from collections import Counter
from contextlib import suppress

import pytest

import lifeguard
from lifeguard import BusyError, DeadlineError
from tests.children import run_clean
from tests.serving.cache.mutants import MUTANTS
from tests.serving.cache.store import Store
from tests.waiting import LIMIT, in_thread

BUDGET = 6
SIZES = {"a": 1, "b": 1, "c": 1, "d": 2, "e": 2, "f": 3, "broken": 2}


class Soak:
    def __init__(self):
        self.store = Store(**SIZES, everything=BUDGET)
        self.store.broken.add("broken")
        self.cache = self.store.cache(BUDGET, idle={"a": 0.001, "d": 0.01}.get)
        self.done = Counter()

    def check(self, model):
        assert not (model.handle.closed or model.frees), "closed under a lease"

    def plain(self, rng, key):
        with self.cache.lease(key) as model:
            time.sleep(rng.random() / 500)
            self.check(model)

    def hasty(self, rng, key):
        with suppress(DeadlineError), lifeguard.deadline(rng.random() / 500):
            dropped = self.cache.lease(key, timeout=rng.random() / 500)
            try:
                self.check(dropped.value)
            finally:
                del dropped  # or a failure's traceback would keep it, and the last close would hang

    def nested(self, rng, key):
        with self.cache.lease(key) as model, suppress(BusyError):
            self.plain(rng, rng.choice("abcdef"))
            self.check(model)

    def shared(self, rng, key):
        with self.cache.lease(key) as model:
            self.check(model)
            share = model.handle.share()
        with share:
            self.cache.evict(key)
            time.sleep(rng.random() / 200)

    def reload(self, rng, key):
        self.cache.reload(key)

    def evict(self, rng, key):
        self.cache.evict(key)

    def tasks(self, rng, key):
        async def hold(key):
            with suppress(OSError):
                async with asyncio.timeout(rng.random() / 100), self.cache.alease(key) as model:
                    await asyncio.sleep(rng.random() / 500)
                    self.check(model)

        async def main():
            await asyncio.gather(*map(hold, rng.choices(list(SIZES), k=4)))

        asyncio.run(main())

    def work(self, seed, steps, patience):
        rng = random.Random(seed)
        actions = [self.plain] * 4 + [self.hasty, self.nested, self.shared]
        actions += [self.reload, self.evict, self.tasks]
        for _ in range(steps):
            action, key = rng.choice(actions), rng.choice(list(SIZES))
            try:
                with lifeguard.deadline(patience):
                    action(rng, key)
                self.done[action.__name__] += 1
            except DeadlineError as error:
                raise AssertionError("room was lost") from error
            except OSError:
                assert key == "broken"
            assert self.store.peak <= BUDGET, "over the budget"

    def run(self, steps, patience=LIMIT):
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-5)
        try:
            workers = [in_thread(self.work, seed, steps, patience) for seed in range(6)]
            if failures := [error for worker in workers if (error := worker.exception())]:
                raise ExceptionGroup("the soak failed", failures)
            self.cache.lease("everything", timeout=patience).release()
            assert self.store.alive() == ["everything"]
        finally:
            sys.setswitchinterval(interval)
            self.cache.close()
        self.store.assert_all_freed_once()
        assert self.store.peak == BUDGET and len(self.done) == 7


@pytest.mark.parametrize("steps", [100, pytest.param(1500, marks=pytest.mark.slow)])
def test_the_soak(steps):
    Soak().run(steps)


@pytest.mark.slow
@pytest.mark.parametrize("mutate", MUTANTS)
def test_control(mutate, monkeypatch):
    symptom = mutate(monkeypatch)
    with pytest.raises(ExceptionGroup) as caught:
        Soak().run(500, patience=2)
    assert caught.group_contains(AssertionError, match=symptom)


# Calls `disturb` before the first line of ours, then the second, and so on.
AT_EVERY_LINE = """
import itertools, logging, sys, lifeguard
from tests.serving.cache.store import Store, use

logging.disable()

def scenario(cache):
    use(cache, "a")
    with cache.lease("a"):
        cache.evict("a")
    use(cache, "b")
    cache.reload("b")
    cache.evict("b")

def each_line(disturb):
    for target in itertools.count():
        store, lines = Store(everything=4), itertools.count()

        def trace(frame, event, argument):
            if not frame.f_globals["__name__"].startswith("lifeguard._serving.cache"):
                return None
            if event == "line" and next(lines) == target:
                disturb(cache)
            return trace

        with store.cache(4) as cache:
            try:
                sys.settrace(trace)
                scenario(cache)
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            use(cache, "everything", timeout=20)
            assert cache.stats().waiting == 0, target
        store.assert_all_freed_once()
        assert store.peak == 4
        if next(lines) <= target:
            return print(target > 150)
"""


@pytest.mark.parametrize(
    "disturb",
    [
        "raise KeyboardInterrupt",
        pytest.param("use(cache, 'c'), cache.stats(), cache.evict('a')", marks=pytest.mark.slow),
    ],
    ids=["ctrl-c", "a handler that uses the cache"],
)
def test_an_interruption_on_any_line_loses_no_room(disturb):
    code = f"{AT_EVERY_LINE}\ndef disturb(cache):\n    {disturb}\neach_line(disturb)"
    assert run_clean(code, timeout=200) == ["True"]
