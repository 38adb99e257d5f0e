"""What threads and tasks do to a world. Each action takes a random generator and the world."""

import contextlib
import ctypes
import gc
import os
import signal
import time
import traceback
from contextvars import Context
from functools import partial

import anyio

import lifeguard
from lifeguard import BusyError, ClosedError
from tests.soak.memory import Block, fail, flaws, guard
from tests.soak.world import BUDGET, KEYS, SHELF

PATIENCE = 0.05  # seconds, for a wait that garbage or a pool's own queue could make endless

_PROTOTYPE = ctypes.CFUNCTYPE(None)
_guarded_use = lifeguard.guarded(Block.use)


class Views:
    """The exit leaves a resource alone if a view of it is alive, so views stop before that."""

    are_allowed = True
    alive = set()  # noqa: RUF012


def a_while(rng):
    return rng.choice([0, 0, 0.0003, 0.002])


def a_timeout(rng):
    return rng.choice([None, None, 0, 0.001, 0.01])


def a_use(rng):
    return partial(Block.use, seconds=a_while(rng))


# Ways to use a handle


def lease(rng, handle):
    with handle.lease(on_cancel=bool) as block:
        block.use(a_while(rng))
    if "no lease" in flaws:
        block.use(PATIENCE, has_lock=False)


def guarded_call(rng, handle):
    _guarded_use(handle, a_while(rng))


def share(rng, handle):
    with handle.share() as other:
        lease(rng, other)


def share_in_a_cycle(_rng, handle):
    garbage = [handle.share()]
    garbage.append(garbage)


def view(rng, handle):
    token = object()
    Views.alive.add(token)
    try:
        if Views.are_allowed:
            with handle.lease() as block:
                block.check()
            with handle.view(8, address=block.address) as memory:
                time.sleep(a_while(rng))
                if bytes(memory) != bytes(ctypes.c_uint64(block.serial)):
                    fail(f"a view of {block.name} dangles")
    finally:
        Views.alive.remove(token)


def callback(rng, handle):
    with handle.lease() as block:
        handle.callback(_PROTOTYPE, partial(block.use, has_lock=False))()
        # This one may meet the destructor, but never outlives what the resource depends on.
        late = handle.callback(_PROTOTYPE, partial(_call_back, block, a_while(rng)))
    with contextlib.suppress(ClosedError):  # it came after the destructor
        lifeguard.guarded(late)()


def _call_back(block, seconds):
    time.sleep(seconds)
    block.check_what_outlives_it()


def call(rng, handle):
    how = {"timeout": a_timeout(rng), "interruptible": rng.random() < 0.5}
    lifeguard.call(handle, a_use(rng), cancel=Block.interrupt, **how)


def submit(rng, handle):
    _await_or_cancel(rng, lifeguard.submit(handle, a_use(rng), timeout=a_timeout(rng)))


def _await_or_cancel(rng, future):
    if rng.random() < 0.3:
        future.cancel()
    else:
        future.result()


def use(rng, handle):
    ways = [lease, lease, guarded_call, share, share_in_a_cycle, view, callback, call, submit]
    rng.choice(ways)(rng, handle)


# What threads do


def use_an_item(rng, world):
    item = rng.choice(world.shelf)
    with contextlib.suppress(ClosedError):
        if item.guarded is item.handle or rng.random() < 0.4:
            use(rng, item.handle)
        else:
            item.guarded.use(a_while(rng))
            list(item.guarded.steps())


def cancel_an_item(rng, world):
    rng.choice(world.shelf).handle.cancel(owned=True)


def _replace_an_item(rng, world):
    at = rng.randrange(SHELF)
    old = world.shelf[at]
    owner, need = (rng.choice([None, rng.choice(world.shelf)]) for _ in range(2))
    with contextlib.suppress(ClosedError):
        world.shelf[at] = world.new_item(rng, owner, need)
    return old.handle


def close_an_item(rng, world):
    close_somehow(rng, _replace_an_item(rng, world))


def close_somehow(rng, thing):
    with contextlib.suppress(BusyError):
        thing.close(cancel=rng.random() < 0.5, wait=rng.random() < 0.7, timeout=a_timeout(rng))


def hold_a_lock(rng, world):
    turnstile = rng.choice(world.turnstiles[2:])
    with turnstile.lock:
        turnstile.pass_through(a_while(rng))


def use_the_slot(rng, world):
    """No swap may close the part under a request."""
    with world.slot.lease() as part:
        time.sleep(a_while(rng))
        use(rng, part)


def swap(rng, world):
    world.slot.swap(world.new_version(rng))


def use_the_cache(rng, world):
    """Nor may an eviction or a reload."""
    with world.cache.lease(rng.randrange(KEYS), timeout=rng.choice([0, PATIENCE])) as [part]:
        time.sleep(a_while(rng))
        use(rng, part)


def manage_the_cache(rng, world):
    with lifeguard.deadline(PATIENCE):
        rng.choice([world.cache.evict, world.cache.reload])(rng.randrange(KEYS))
    if world.cache.stats().used > BUDGET:
        fail("the cache is over its budget")


def use_the_pool(rng, world):
    def task(work):
        with lifeguard.deadline(PATIENCE), world.slot.lease() as part:
            lifeguard.call(part, work)

    _await_or_cancel(rng, world.pool.submit(task, a_use(rng)))


def collect(rng, _world):
    gc.collect(rng.randrange(3))


def fork(rng, world):
    with world.slot.lease() as part:
        pid = os.fork()
        if pid == 0:
            try:
                Context().run(_be_a_child, rng, world, part)
            except BaseException:
                fail(f"in a forked child:\n{traceback.format_exc()}")
            os._exit(0)
    if os.waitpid(pid, 0)[1]:
        fail("a forked child failed or hung")


def _be_a_child(rng, world, inherited):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(30)
    with contextlib.suppress(ClosedError):
        inherited.lease()
        fail("an inherited handle gave a lease")
    for turnstile in world.turnstiles[2:]:  # every lock is free
        with guard(Block("child's"), lock=turnstile.lock) as handle:
            lifeguard.submit(handle, a_use(rng), timeout=30).result()
        if not handle.destroyed:
            fail("a forked child could not destroy its own handle")
    for each in world.closeables():
        each.close()
    gc.collect()
    report = lifeguard.shutdown()
    if report.abandoned or report.errors:
        fail(f"a forked child's shutdown gave {report}")


OF_THREADS = [use_an_item, use_the_slot, use_the_cache] * 3
OF_THREADS += [cancel_an_item, close_an_item, close_an_item, hold_a_lock, swap]
OF_THREADS += [manage_the_cache, use_the_pool]


# What tasks do


async def _use_from_a_task(rng, handle):
    if rng.random() < 0.5:
        await lifeguard.acall(handle, a_use(rng), timeout=a_timeout(rng), cancel=Block.interrupt)
    else:
        async with handle.alease(timeout=a_timeout(rng)) as block:
            await anyio.sleep(a_while(rng))
            block.use()


async def await_an_item(rng, world):
    with contextlib.suppress(ClosedError):
        await _use_from_a_task(rng, rng.choice(world.shelf).handle)


async def await_the_slot(rng, world):
    async with world.slot.alease() as part:
        await _use_from_a_task(rng, part)


async def await_the_cache(rng, world):
    async with world.cache.alease(rng.randrange(KEYS), timeout=PATIENCE) as [part]:
        await _use_from_a_task(rng, part)


async def aclose_an_item(rng, world):
    with contextlib.suppress(BusyError):
        await _replace_an_item(rng, world).aclose(cancel=rng.random() < 0.5, timeout=a_timeout(rng))


OF_TASKS = [await_an_item, await_the_slot, await_the_cache] * 2 + [aclose_an_item]
