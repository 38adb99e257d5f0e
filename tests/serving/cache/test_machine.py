"""Seeded sequences of leases, timeouts, cancelled tasks, reloads, evictions and failing loads.

The steps are chosen, but the cache's threads run freely between them. What must hold is therefore
judged by the store's own count, and at the end by whether all the room can still be had.
"""

import asyncio
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import Flaky
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)

from lifeguard import BusyError, DeadlineError
from tests.serving.cache.mutants import MUTANTS
from tests.serving.cache.store import Store
from tests.waiting import LIMIT

BUDGET = 4
SIZES = {"a": 1, "b": 1, "c": 2, "d": 3}
keys = st.sampled_from(sorted(SIZES))
indices = st.integers(0, 7)


def take(items, index):
    """One item or none. A precondition would make the choice of rules depend on timing."""
    return [items.pop(index % len(items))] if items else []


class Machine(RuleBasedStateMachine):
    patience = LIMIT
    note_failure = staticmethod(print)

    def require(self, condition, symptom):
        """Hypothesis runs a failing sequence again, and hides its error if that run differs."""
        if not condition:
            self.note_failure(symptom)
            raise AssertionError(symptom)

    def __init__(self):
        super().__init__()
        self.store = Store(**SIZES, everything=BUDGET)
        self.cache = self.store.cache(BUDGET, idle={"b": 0.002}.get)
        self.loop = asyncio.new_event_loop()
        self.leases, self.shares, self.tasks, self.ended = [], [], [], []
        self.in_tasks = []  # the models that tasks are holding
        self.least_version = dict.fromkeys(SIZES, 0)

    def check_version(self, key, least, model):
        assert model.key == key
        assert model.version >= least, "a lease got a version from before a reload"

    @rule(key=keys, timeout=st.sampled_from([0, 0.01]))
    def lease(self, key, timeout):
        least = self.least_version[key]
        with suppress(DeadlineError, BusyError, OSError):
            self.leases.append(self.cache.lease(key, timeout=timeout))
            self.check_version(key, least, self.leases[-1].value)

    @rule(index=indices, how=st.sampled_from(["release", "drop", "share"]))
    def end_lease(self, index, how):
        for lease in take(self.leases, index):
            if how == "share":
                self.shares.append(lease.value.handle.share())
            if how != "drop":
                lease.release()

    @rule(index=indices)
    def close_share(self, index):
        for share in take(self.shares, index):
            share.close()

    @rule(key=keys, timeout=st.sampled_from([None, 0.002]))
    def lease_in_a_task(self, key, timeout):
        async def hold():
            least = self.least_version[key]
            with suppress(DeadlineError, OSError):
                async with self.cache.alease(key, timeout=timeout) as model:
                    self.check_version(key, least, model)
                    self.in_tasks.append(model)
                    try:
                        await asyncio.Event().wait()
                    finally:
                        self.in_tasks.remove(model)

        self.tasks.append(self.loop.create_task(hold()))

    @rule(key=keys)
    def reload_in_a_task(self, key):
        async def reload():
            least = self.store.begun[key] + 1
            with suppress(OSError, ValueError):
                await self.cache.areload(key)
                self.least_version[key] = max(least, self.least_version[key])

        self.tasks.append(self.loop.create_task(reload()))

    @rule(index=indices)
    def cancel_task(self, index):
        for task in take(self.tasks, index):
            self.ended.append(task)
            task.cancel()

    @rule(key=keys)
    def evict(self, key):
        self.cache.evict(key)

    @rule(key=keys)
    def break_or_mend_loads(self, key):
        self.store.broken ^= {key}

    @rule(key=keys)
    def hold_or_free_loads(self, key):
        if (gate := self.store.gates.pop(key, None)) is None:
            self.store.hold(key)
        else:
            gate.set()

    @invariant()
    def the_promises_hold(self):
        self.loop.run_until_complete(asyncio.sleep(0.0005))
        self.require(self.store.peak <= BUDGET, "over the budget")
        self.require(self.cache.stats().used <= BUDGET, "over the budget")
        for model in [lease.value for lease in self.leases] + self.in_tasks:
            self.require(not (model.handle.closed or model.frees), "closed under a lease")

    def teardown(self):
        try:
            self.let_go()
            with suppress(DeadlineError):
                self.cache.lease("everything", timeout=self.patience).release()
            self.require(self.store.alive() == ["everything"], "room was lost")
            self.require(self.store.peak <= BUDGET, "over the budget")
        finally:
            self.cache.close()
            self.loop.close()
        self.store.assert_all_freed_once()
        assert self.cache.stats().waiting == 0

    def let_go(self):
        async def end_tasks():
            tasks = self.tasks + self.ended
            for task in tasks:
                task.cancel()
            return await asyncio.gather(*tasks, return_exceptions=True)

        while self.store.gates:
            self.store.gates.popitem()[1].set()
        while self.leases:
            self.leases.pop().release()
        while self.shares:
            self.shares.pop().close()
        for outcome in self.loop.run_until_complete(end_tasks()):
            if isinstance(outcome, Exception):
                raise outcome


def run(machine, examples, number=0):
    options = settings(
        max_examples=examples,
        stateful_step_count=40,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # threads make a run too loose to shrink
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(number)(machine), settings=options)


def test_the_machine():
    run(Machine, 25)


@pytest.mark.slow
@pytest.mark.parametrize("number", [1, 2])
def test_the_machine_at_length(number):
    run(Machine, 120, number)


@pytest.mark.slow
@pytest.mark.parametrize("mutate", MUTANTS)
def test_control(mutate, monkeypatch):
    seen = []

    class Hasty(Machine):
        patience = 1
        note_failure = staticmethod(seen.append)

    symptom = mutate(monkeypatch)
    with pytest.raises((AssertionError, Flaky, ExceptionGroup)):
        run(Hasty, 500)
    assert symptom in seen
