"""How often a Cache hits, and what a hit and a miss cost."""

import asyncio
import random
import time
import timeit
from collections.abc import Iterator
from functools import partial

# First, so that it turns telemetry off before onnxruntime loads.
from lifeguard.ort import InferenceSession

# isort: split
import onnxruntime

from benchmarks import traces
from benchmarks.comparison import Row, ratio
from lifeguard import Cache
from tests.ort import models
from tests.ort.runs import with_threads

ZIPF = [
    ("Zipf, 20 keys over 5 places", traces.zipf(20, 6000), 5),
    ("the same, shifting every 500 requests", traces.zipf(20, 6000, shift_every=500), 5),
    ("Zipf, 100 keys over 16 places", traces.zipf(100, 6000), 16),
    ("the same, shifting every 500 requests", traces.zipf(100, 6000, shift_every=500), 16),
]


def measure() -> Iterator[Row]:
    rotations = {places: traces.rotation(places + 1) for places in range(4, 17)}
    rates = {places: hit_rate(trace, places) for places, trace in rotations.items()}
    for places in sorted({min(rates, key=rates.get), 8, 16}):
        name = f"{places + 1} keys in rotation over {places} places"
        if rates[places] == min(rates.values()):
            name += ", the worst of 4 to 16"
        yield rate_row(name, rates[places], rotations[places], places, must=0.6, part=1)
    for name, trace, places in ZIPF:
        yield rate_row(name, hit_rate(trace, places), trace, places, must=None, part=0.5)

    for name, options in [("", ""), (", with timeout=", ", timeout=60")]:
        value, detail = compare_runs(options)
        yield Row(f"one-node run through a hit{name}", "stock", value, 2, 1.3, detail=detail)
    value, detail = compare_awaits()
    yield Row("one-node arun through a hit", "arun alone", value, detail=detail)
    for few in 10, 100:
        value, detail = compare_sizes(few)
        name = f"a hit among {10 * few:,} entries, at random"
        yield Row(name, f"among {few}", value, 1.3, 1, detail=detail)
    for entries in 10, 1000:
        name = f"a miss that evicts, among {entries:,} entries, besides the load"
        yield Row(name, "", miss_time(entries) * 1e3, unit=" ms")
    for name, work in ("entries, each evicted once", churn), ("keys that wait at once", crowd):
        value, detail = ratio(partial(cpu_time, work, 2000), partial(cpu_time, work, 200), 3)
        yield Row(f"2,000 {name}", "200", value, 20, 10, detail=detail)


def hit_rate(trace, places):
    with Cache(str, budget=places) as cache:
        for key in trace:
            cache.lease(key).release()
        return cache.stats().hits / len(trace)


def rate_row(name, rate, trace, places, must, part):
    """The aim is that part of the way from LRU to the optimum."""
    lru, best = traces.lru(trace, places), traces.optimum(trace, places)
    return Row(
        f"hit rate: {name}",
        "LRU",
        rate,
        lru if must is None else must,
        lru + part * (best - lru),
        unit="",
        detail=f"{rate:.3f}; LRU {lru:.3f}, optimum {best:.3f}",
        at_least=True,
    )


def timer_of(statement, scope):
    return timeit.Timer(statement, timer=time.thread_time, globals=scope)


def tiny(key, kind=InferenceSession):
    # One thread each: an idle session's pool would spin, and slow the others down.
    return kind(models.tiny(), with_threads(1))


def compare_runs(options, number=250):
    """Two keys take turns, since a repeat of one key saves the policy some work."""
    stock = {key: tiny(key, onnxruntime.InferenceSession) for key in "ab"}
    through = f"with cache.lease(key{options}) as session: session.run(names, feed)"
    with Cache(tiny, budget=2) as cache:
        scope = {"names": ["y"], "feed": models.FEED, "cache": cache, "stock": stock}
        ours = timer_of(f"for key in 'ab':\n    {through}", scope)
        theirs = timer_of("for key in 'ab': stock[key].run(names, feed)", scope)
        return ratio(
            lambda: ours.timeit(number) / number / 2,
            lambda: theirs.timeit(number) / number / 2,
            101,
        )


def compare_awaits(number=100):
    async def through():
        async with cache.alease("a") as session:
            await session.arun(None, models.FEED)

    async def alone():
        await session.arun(None, models.FEED)

    async def timed(run):
        began = time.perf_counter()
        for _ in range(number):
            await run()
        return (time.perf_counter() - began) / number

    with Cache(tiny, budget=1) as cache, tiny("a") as session, asyncio.Runner() as runner:
        return ratio(lambda: runner.run(timed(through)), lambda: runner.run(timed(alone)))


def filled(entries):
    cache = Cache(str, budget=entries)
    for key in range(entries):
        cache.lease(key).release()
    return cache


def compare_sizes(few, number=20_000):
    def timer(cache):
        keys = random.Random(0).choices([entry.key for entry in cache.stats().entries], k=number)
        scope = {"cache": cache, "keys": keys}
        hits = timer_of("for key in keys:\n    with cache.lease(key): pass", scope)
        return lambda: hits.timeit(1) / number

    with filled(10 * few) as large, filled(few) as small:
        return ratio(timer(large), timer(small))


def miss_time(entries, number=200):
    with filled(entries) as cache:
        began = time.perf_counter()
        for key in range(entries, entries + number):
            cache.lease(key).release()
        return (time.perf_counter() - began) / number


def cpu_time(work, keys):
    began = time.process_time()
    work(keys)
    return time.process_time() - began


def churn(entries):
    with filled(entries) as cache:
        for key in range(entries, 2 * entries):
            cache.lease(key).release()


def crowd(keys):
    async def request(cache, key):
        async with cache.alease(key):
            await asyncio.sleep(0)

    async def main():
        async with Cache(str, budget=4, size=lambda key: 1) as cache:
            await asyncio.gather(*(request(cache, key) for key in range(keys)))

    asyncio.run(main())
