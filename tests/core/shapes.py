"""Graphs that a user could build, by which tests count and benchmarks time the growth of cost.

A shape is a function of `n`. It builds something with about `n` parts, changes it, and closes it.

A few steps cost more as a second thing grows:

- Replacing a kept object or a need costs as much as the fewer of the handle's dependants and the
  process's leases, plus the transfers above the handle.
- Giving a transferred handle a need that its new owners lack costs as much as the transfers above
  it, since each new owner gets an edge.
- Closing a handle again while a call holds it costs as much as what it owns and has not destroyed.
- Cancelling a Slot's lease costs as much as the leases on that version.
- Beginning to wait for a `Limit(n)` costs `n`, to list its holders.
"""

import asyncio
import gc
import threading
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import lifeguard
from lifeguard import Handle, Scope, Slot

Shape = Callable[[int], object]
Order = Callable[[list[Any]], Iterable[Any]]

SHAPES: dict[str, Shape] = {}
THREADED: dict[str, Shape] = {}  # how much work these take depends a little on timing

_ORDERS: dict[str, Order] = {"oldest first": iter, "newest first": reversed}


def shape(function: Shape) -> None:
    SHAPES[function.__name__.replace("_", " ")] = function


def threaded(function: Shape) -> None:
    THREADED[function.__name__.replace("_", " ")] = function


def in_both_orders(function: Callable[[int, Order], object]) -> None:
    for name, order in _ORDERS.items():
        SHAPES[f"{function.__name__.replace('_', ' ')}, {name}"] = partial(function, order=order)


def new(**options: Any) -> Handle[int]:
    return Handle(1, id, warn=False, **options)


def many(n: int, **options: Any) -> list[Handle[int]]:
    return [new(**options) for _ in range(n)]


def chain(n: int) -> list[Handle[int]]:
    """Each is owned by the one before."""
    handles = [new()]
    for _ in range(n):
        handles.append(new(owner=handles[-1]))
    return handles


def transferred_chain(n: int) -> list[Handle[int]]:
    """Each has been transferred to the one before."""
    handles = many(n)
    for to, handle in reversed([*pairwise(handles)]):
        handle.transfer(to=to)
    return handles


def close(handles: Iterable[Any]) -> None:
    for handle in handles:
        handle.close()


def release(leases: Iterable[Any]) -> None:
    for lease in leases:
        lease.release()


# Owners and needs


@in_both_orders
def children_closed_one_by_one(n: int, order: Order) -> None:
    with new() as owner:
        close(order(many(n, owner=owner)))


@in_both_orders
def chain_of_owners_closed_one_by_one(n: int, order: Order) -> None:
    close(order(chain(n)))


@in_both_orders
def tree_closed_one_by_one(n: int, order: Order) -> None:
    handles = [new()]
    for index in range(n):
        handles.append(new(owner=handles[index // 2]))
    close(order(handles))


@shape
def nested_scopes(n: int) -> None:
    with Scope() as scope:
        for _ in range(n):
            scope = Scope(owner=scope)


@in_both_orders
def chain_of_needs(n: int, order: Order) -> None:
    handles = many(n)
    for user, other in order([*pairwise(handles)]):
        user.need("next", other)
    close(order(handles))


@in_both_orders
def chain_of_needs_taken_apart(n: int, order: Order) -> None:
    handles = many(n)
    for user, other in pairwise(handles):
        user.need("next", other)
    for user in order(handles):
        user.need("next", None)
    close(handles)


@in_both_orders
def needs_along_a_chain_of_owners(n: int, order: Order) -> None:
    handles = chain(n)
    with new() as library:
        for handle in order(handles):
            handle.need("library", library)
        handles[0].close()


@in_both_orders
def needs_of_one_handle_removed(n: int, order: Order) -> None:
    with new() as user:
        others = many(n)
        for key, other in enumerate(others):
            user.need(key, other)
        close(others)
        for key in order([*range(n)]):
            user.need(key, None)


@in_both_orders
def needs_on_one_handle_removed(n: int, order: Order) -> None:
    users = many(n)
    with new() as other:
        for user in users:
            user.need("key", other)
    for user in order(users):
        user.need("key", None)
    close(users)


@shape
def one_need_replaced_under_many_children(n: int) -> None:
    with Scope() as scope:
        many(n, owner=scope)
        for _ in range(n):
            with new() as other:
                scope.need("key", other)


@shape
def one_need_replaced_between_two_large_handles(n: int) -> None:
    with Scope() as user, Scope() as other:
        many(n, owner=user), many(n, owner=other)
        for _ in range(n):
            user.need("key", other)


# Shares and views


@in_both_orders
def shares_of_one_handle(n: int, order: Order) -> None:
    with new() as handle:
        shares = [handle.share() for _ in range(n)]
    close(order(shares))


@shape
def scope_of_shares_of_closed_handles(n: int) -> None:
    with Scope() as scope:
        for handle in many(n):
            handle.share(owner=scope)
            handle.close()


@shape
def views_of_one_handle(n: int) -> None:
    with new() as handle:
        views = [handle.view(0, address=8) for _ in range(n)]
    views.clear()


# Transfers


@shape
def transfers_to_one_handle(n: int) -> None:
    with new() as library, new() as to:
        for handle in many(n, needs=[library]):
            handle.keep("buffer", object())
            handle.transfer(to=to)


@shape
def transfers_to_one_handle_that_each_need_another(n: int) -> None:
    with new() as to:
        others = many(n)
        for other in others:
            new(needs=[other]).transfer(to=to)
        for other in others:
            other.transfer(to=to)


@shape
def transfers_of_what_was_needed_under_a_key(n: int) -> None:
    with new() as to:
        others = many(n)
        for other in others:
            user = new()
            user.transfer(to=to)
            user.need("key", other)
        for other in others:
            other.transfer(to=to)


@in_both_orders
def transfers_in_a_chain(n: int, order: Order) -> None:
    handles = many(n)
    for to, handle in order([*pairwise(handles)]):
        handle.transfer(to=to)
    handles[0].close()


@in_both_orders
def transfers_in_a_chain_with_kept_objects(n: int, order: Order) -> None:
    handles = many(n)
    for to, handle in order([*pairwise(handles)]):
        handle.keep("buffer", object())
        handle.transfer(to=to)
    handles[0].close()


@in_both_orders
def transfers_in_a_chain_with_one_need(n: int, order: Order) -> None:
    with new() as library:
        handles = many(n, needs=[library])
        for to, handle in order([*pairwise(handles)]):
            handle.transfer(to=to)
        handles[0].close()


@in_both_orders
def objects_kept_along_a_chain_of_transfers(n: int, order: Order) -> None:
    handles = transferred_chain(n)
    for handle in order(handles):
        handle.keep("buffer", object())
    handles[0].close()


@shape
def transfers_each_to_a_new_handle_that_replaces_it(n: int) -> None:
    with new() as library:
        handle = new()
        for _ in range(n):
            to = new(needs=[library])
            handle.keep("buffer", object())
            handle.transfer(to=to)
            handle = to
        handle.close()


@shape
def transfers_of_a_large_handle(n: int) -> None:
    with new() as one, new() as other:
        handle = new()
        children = many(n, owner=handle)
        for key in range(n):
            handle.keep(key, object())
        for turn in range(len(children)):
            handle.transfer(to=one if turn % 2 else other)


@in_both_orders
def transfers_in_a_chain_off_the_loop(n: int, order: Order) -> None:
    handles = many(n)
    with Slot(handles[0]):
        for to, handle in order([*pairwise(handles)]):
            handle.transfer(to=to)


@in_both_orders
def transfers_in_a_chain_with_locks(n: int, order: Order) -> None:
    for lock in lifeguard.Lock(), lifeguard.Limit(2):
        handles = [new(lock=lock if index % 2 else None) for index in range(n)]
        for to, handle in order([*pairwise(handles)]):
            handle.transfer(to=to)
        handles[0].close()


@shape
def transfers_of_many_handles_from_one_recipient_to_another(n: int) -> None:
    with new() as library, new() as one, new() as other:
        handles = many(n, needs=[library])
        for to in one, other:
            for handle in handles:
                handle.transfer(to=to)


@shape
def transfers_within_a_slots_version(n: int) -> None:
    version = new()
    with Slot(version):
        one, other, handle = many(3, owner=version)
        children = many(n, owner=handle)
        for turn in range(len(children)):
            handle.transfer(to=one if turn % 2 else other)


# Kept objects


@shape
def kept_objects(n: int) -> None:
    with new() as handle:
        for key in range(n):
            handle.keep(key, object())


@shape
def kept_object_replaced_beside_unrelated_leases(n: int) -> None:
    with Scope() as scope, new() as handle, new(owner=handle):
        leases = [other.lease() for other in many(n, owner=scope)]
        for _ in range(n):
            handle.keep("buffer", object())
        release(leases)


@shape
def kept_object_replaced_under_many_leases(n: int) -> None:
    with new() as handle:
        leases = [handle.lease() for _ in range(n)]
        for _ in range(n):
            handle.keep("buffer", object())
        release(leases)


@in_both_orders
def need_replaced_between_overlapping_leases(n: int, order: Order) -> None:
    with new() as handle:
        leases = []
        for _ in range(n):
            leases.append(handle.lease())
            with new() as other:
                handle.need("key", other)
        release(order(leases))


# Slots


@shape
def swaps(n: int) -> None:
    with Slot(new()) as slot:
        for _ in range(n):
            slot.swap(new())


@in_both_orders
def swaps_with_every_version_draining(n: int, order: Order) -> None:
    slot, leases = Slot(new()), []
    for _ in range(n):
        leases.append(slot.lease())
        slot.swap(new())
    slot.close(cancel=False, wait=False)
    release(order(leases))


# Leases, waiters and drops


@in_both_orders
def leases_on_a_closed_handle(n: int, order: Order) -> None:
    with new() as handle:
        leases = [handle.lease(on_cancel=bool) for _ in range(n)]
    release(order(leases))


@in_both_orders
def leases_on_the_children_of_a_closed_scope(n: int, order: Order) -> None:
    with Scope() as scope:
        leases = [child.lease() for child in many(n, owner=scope)]
    release(order(leases))


@shape
def leased_children_closed_one_by_one(n: int) -> None:
    with new() as owner:
        children = many(n, owner=owner)
        leases = [child.lease() for child in children]
        close(children)
        release(leases)


@shape
def leases_cancelled_one_by_one(n: int) -> None:
    with new() as handle:
        leases = [handle.lease(on_cancel=bool) for _ in range(n)]
        for lease in leases:
            lease.cancel()
        release(leases)


@in_both_orders
def branches_of_a_lease(n: int, order: Order) -> None:
    with new(lock=lifeguard.Limit(1)) as handle:
        leases = [handle.lease()]
        for _ in range(n):
            leases.append(leases[-1].branch())
        release(order(leases))


@shape
def waiters_that_are_cancelled(n: int) -> None:
    async def wait(handle: Handle[int]) -> None:
        async with handle.alease():
            raise AssertionError("the Limit is full")

    async def main() -> None:
        with new(lock=lifeguard.Limit(1)) as handle:
            async with handle.alease():
                tasks = [asyncio.create_task(wait(handle)) for _ in range(n)]
                while handle._node.lock._waiting < n:
                    await asyncio.sleep(0)
                await asyncio.sleep(0)
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    asyncio.run(main())


@threaded
def queued_tasks_cancelled_by_a_close(n: int) -> None:
    pool, go = lifeguard.ThreadPool(1), threading.Event()
    pool.submit(go.wait)
    for _ in range(n):
        pool.submit(bool)
    pool.close(wait=False)
    go.set()
    pool.close()


@threaded
def destructors_behind_one_lock(n: int) -> None:
    lock = lifeguard.Lock()
    with Scope() as scope, lock:
        for handle in many(n, owner=scope, lock=lock):
            handle.close(wait=False)


@threaded
def destructors_on_a_pool(n: int) -> None:
    with lifeguard.ThreadPool(2) as pool, Scope() as scope:
        for handle in many(n, owner=scope, destroy_on=pool):
            handle.close(wait=False)


@shape
def destructors_that_fail(n: int) -> None:
    try:
        with Scope() as scope:
            for _ in range(n):
                Handle(1, len, owner=scope)
    except lifeguard.DestroyError as error:
        assert len(error.errors) == n


@threaded
def handles_closed_by_tasks(n: int) -> None:
    async def main() -> None:
        await asyncio.gather(*(handle.aclose() for handle in many(n)))

    asyncio.run(main())


@in_both_orders
def chain_of_owners_dropped(n: int, order: Order) -> None:
    handles: list[Any] = chain(n)
    for index in order([*range(len(handles))]):
        handles[index] = None


@shape
def handles_dropped_in_one_collection(n: int) -> None:
    cycle: list[object] = [chain(n), many(n)]
    cycle.append(cycle)
    del cycle
    gc.collect()


@shape
def handles_adopted(n: int) -> None:
    lifeguard.adopt(partial(chain, n)).close()
    lifeguard.adopt(partial(many, n)).close()


@shape
def shutdown_of_busy_handles(n: int) -> None:
    with Scope() as scope:
        leases = [handle.lease() for handle in many(n) + many(n, owner=scope)]
        lifeguard.shutdown(timeout=0)
        release(leases)
