"""Races with a ThreadPool's worker, which is thread 0."""

from contextlib import suppress
from functools import partial
from threading import get_ident

import lifeguard
from lifeguard import ClosedError

from .parts import race


def _pool_and_task(ledger):
    """A pool, and a task that uses what the pool needs."""
    with ledger.handle("library") as library:
        pool = lifeguard.ThreadPool(1, needs=[library])
    return pool, partial(ledger["library"].call, partial(ledger.events.append, "(task)"))


def _require_settled(ledger, future):
    ledger.require(future.done(), "a future is still pending")
    has_run = "(task)" in ledger.events
    ledger.require(future.cancelled() != has_run, "a task was lost, or ran though cancelled")


def _submit_against(ledger, cancel):
    (pool, task), futures = _pool_and_task(ledger), []

    def submit():
        with suppress(ClosedError):
            futures.append(pool.submit(task))

    def close():
        pool.close(cancel=cancel)
        ledger.require_destroyed("library")
        ledger.require(all(each.done() for each in futures), "close left a future pending")

    yield submit, close
    for future in futures:
        _require_settled(ledger, future)
        ledger.require(cancel or not future.cancelled(), "a graceful close cancelled a task")


@race
def submit_against_the_pools_close(ledger):
    yield from _submit_against(ledger, cancel=True)


@race
def submit_against_the_pools_shutdown(ledger):
    yield from _submit_against(ledger, cancel=False)


@race
def futures_cancel_against_its_start(ledger):
    pool, task = _pool_and_task(ledger)
    future = pool.submit(task)

    def cancel():
        future.cancel()
        pool.shutdown()

    yield [cancel]
    _require_settled(ledger, future)


@race
def pool_that_its_own_task_closes(ledger):
    pool, _ = _pool_and_task(ledger)
    future = pool.submit(pool.close)
    yield [pool.shutdown]
    future.result(0)


@race
def destructor_on_a_pool_against_its_close(ledger):
    pool, _ = _pool_and_task(ledger)

    def destroy(resource):
        ledger.require(get_ident() in pool._workers._idents, "a destructor ran off its pool")
        resource.destroy()

    a = lifeguard.Handle(ledger.resource("a", [ledger["library"]]), destroy, destroy_on=pool)
    yield partial(a.close, wait=False), pool.close
