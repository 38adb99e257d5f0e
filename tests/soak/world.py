"""A scope, a slot, a cache and a pool, with the handles in them."""

import random
from typing import NamedTuple

import lifeguard
from tests.soak.memory import Block, Turnstile, guard

BUDGET, KEYS, SHELF = 5, 7, 6


class PlannedError(Exception):
    pass


class Item(NamedTuple):
    guarded: object  # a handle or a proxy
    block: Block

    @property
    def handle(self):
        return getattr(self.guarded, "handle", self.guarded)


class World:
    def __init__(self, rng):
        self.is_ending = False
        self.turnstiles = turnstiles = [
            None,
            None,
            Turnstile(lifeguard.Lock(), 1),
            Turnstile(lifeguard.Limit(2), 2),
        ]
        self.scope = lifeguard.Scope("world")
        self.pool = lifeguard.ThreadPool(2, owner=self.scope)
        self.shelf = [self.new_item(rng) for _ in range(SHELF)]
        self.slot = lifeguard.Slot(self.new_version(rng))
        loads = random.Random(rng.random())

        def load(_key):  # it must not refer to the world, which may be dropped
            parts = [_new_part(loads, turnstiles)]
            if loads.random() < 0.1:
                raise PlannedError
            return parts

        self.cache = lifeguard.Cache(
            load,
            budget=BUDGET,
            size=lambda key: 1 + key % 2,
            idle=rng.choice([None, 0.01]),
            owner=rng.choice([None, self.scope]),
        )

    def new_item(self, rng, owner=None, need=None):
        outlived_by = [item.block for item in (owner, need) if item is not None]
        where = rng.choice([None, None, "off-loop", self.pool])
        block = Block("item", outlived_by, rng.choice(self.turnstiles), where == "off-loop")
        options = {"owner": self.scope if owner is None else owner.handle, "destroy_on": where}
        if need is not None:
            return Item(guard(block, needs=[need.handle], **options), block)
        # A proxy that came too late for its owner would be leaked, and keep the pool for good.
        as_proxy = owner is None and rng.random() < 0.5
        return Item(guard(block, as_proxy, **options), block)

    def new_version(self, rng):
        """Its value is a part that it owns, for requests to lease in their turn."""
        return lifeguard.adopt(lambda: _new_part(rng, self.turnstiles))

    def closeables(self):
        return [self.scope, self.pool, self.slot, self.cache]


def _new_part(rng, turnstiles):
    return guard(Block("part", (), rng.choice(turnstiles), off_loop=True))
