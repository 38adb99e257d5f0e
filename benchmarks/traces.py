"""Sequences of keys, and the hit rates that three eviction policies have on them."""

import random
from collections import OrderedDict

from lifeguard._serving.cache.policy import Policy


def rotation(keys, rounds=100, burst=1):
    return [key for _ in range(rounds) for key in range(keys) for _ in range(burst)]


def zipf(keys, length=20_000, exponent=1.0, shift_every=None, seed=0):
    """With `shift_every`, the keys are ranked afresh after that many requests."""
    rng, ranking, trace = random.Random(seed), list(range(keys)), []
    weights = [1 / rank**exponent for rank in range(1, keys + 1)]
    while len(trace) < length:
        rng.shuffle(ranking)
        trace += rng.choices(ranking, weights, k=shift_every or length)
    return trace


def ours(trace, places):
    policy, cached, hits = Policy(), {}, 0
    for key in trace:
        if key in cached:
            hits += 1
            policy.use(cached[key])
            continue
        policy.use(usage := policy.recall(key))
        if len(cached) == places:
            first, *_ = policy.rank(cached.values())
            victim = next(each for each in cached if cached[each] is first)
            policy.remember(victim, cached.pop(victim), len(cached))
        cached[key] = usage
    return hits / len(trace)


def lru(trace, places):
    cached, hits = OrderedDict(), 0
    for key in trace:
        hits += key in cached
        cached[key] = None
        cached.move_to_end(key)
        if len(cached) > places:
            cached.popitem(last=False)
    return hits / len(trace)


def optimum(trace, places):
    """Belady's: it knows the future, and evicts the key whose next use is furthest off."""
    following, next_use = [], {}
    for at in reversed(range(len(trace))):
        following.append(next_use.get(trace[at], len(trace)))
        next_use[trace[at]] = at
    cached, hits = {}, 0
    for key in trace:
        hits += key in cached
        if key not in cached and len(cached) == places:
            del cached[max(cached, key=cached.get)]
        cached[key] = following.pop()
    return hits / len(trace)
