"""Races of a close with leases, other closes and the collector."""

import gc
import sysconfig
from contextlib import suppress
from functools import partial
from threading import get_ident

import lifeguard
from lifeguard import BusyError, DestroyError
from lifeguard._core.options import Dispatcher

from ..ledger import LOG
from ..scheduler import pause
from .parts import call, close, collect, finish, race

GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")


@race
def lease_against_close(ledger):
    a = ledger.handle("a")
    yield partial(call, ledger, a), partial(close, ledger, a, "a")


@race
def lease_against_close_without_waiting(ledger):
    a = ledger.handle("a")
    yield partial(call, ledger, a), partial(a.close, wait=False)


@race
def lease_against_owners_close(ledger):
    owner = ledger.handle("owner")
    child = ledger.handle("child", owner=owner)
    yield partial(call, ledger, child), partial(close, ledger, owner, "child", "owner")


@race
def release_against_timeout(ledger):
    a = ledger.handle("a")

    def close_in_time():
        with suppress(BusyError):
            close(ledger, a, "a", timeout=1)

    yield partial(finish, a.lease(handoff=True)), close_in_time


@race
def two_last_leases(ledger):
    owner = ledger.handle("owner")
    leases = [ledger.handle(name, owner=owner).lease(handoff=True) for name in "ab"]
    owner.close(wait=False)
    yield [partial(finish, lease) for lease in leases]
    ledger.require(ledger.events == ["b", "a", "owner"], "not newest first")


@race
def two_closers(ledger):
    a = ledger.handle("a")
    yield [partial(close, ledger, a, "a")] * 2


@race
def two_closers_of_a_tree(ledger):
    owner = ledger.handle("owner")
    child = ledger.handle("child", owner=owner)
    yield partial(close, ledger, owner, "child", "owner"), partial(close, ledger, child, "child")


@race
def two_closers_and_a_call(ledger):
    a = ledger.handle("a")
    yield (
        partial(finish, a.lease(handoff=True)),
        *[partial(close, ledger, a, "a", cancel=False)] * 2,
    )


@race
def collection_against_close(ledger):
    owner = ledger.handle("owner")
    garbage = [ledger.handle("child", owner=owner)]
    yield partial(collect, garbage), partial(close, ledger, owner, "child", "owner")


@race
def collected_lease_against_close(ledger):
    a = ledger.handle("a")
    garbage = [a.lease(handoff=True)]

    def collect_until_gone():
        collect(garbage)
        # If the closer was looking at the lease just then, and lets go of it last, a free-threaded
        # interpreter leaves it for the thread that made it, or for the next pass.
        while not GIL and a.leases:
            pause(1)
            gc.collect(0)

    yield collect_until_gone, partial(close, ledger, a, "a")


@race
def failing_destructor_against_two_closers(ledger):
    def fail(resource):
        resource.destroy()
        raise OSError

    a, told = lifeguard.Handle(ledger.resource("a"), fail), []

    def close_and_listen(**options):
        try:
            a.close(**options)
        except DestroyError as error:
            told.append(error)

    yield close_and_listen, partial(close_and_listen, wait=False)
    ledger.require(len(told) + len(LOG) == 1, "the error was not reported exactly once")
    LOG.clear()


@race
def failing_destructor_against_a_timeout(ledger):
    def fail(resource):
        resource.destroy()
        raise OSError

    a, told = lifeguard.Handle(ledger.resource("a"), fail), []
    lease = a.lease(handoff=True)
    a.close(wait=False)

    def close_in_time():
        try:
            a.close(timeout=0)
        except DestroyError as error:
            told.append(error)
        except BusyError:
            pass

    yield close_in_time, lease.release
    ledger.require(len(told) + len(LOG) == 1, "the error was not reported exactly once")
    LOG.clear()


@race
def destructor_on_another_thread(ledger):
    callers = []

    class Elsewhere(Dispatcher):
        def is_here(self):
            return get_ident() not in callers

    owner = ledger.handle("owner")
    child = ledger.handle("child", owner=owner, destroy_on=Elsewhere())

    def as_caller(function, *args, **options):
        callers.append(get_ident())
        function(*args, **options)

    yield (
        partial(as_caller, child.close, wait=False),
        partial(as_caller, close, ledger, owner, "child", "owner"),
    )


@race
def destructor_that_leases_its_need(ledger):
    need = ledger.handle("need")

    def destroy(resource):
        finish(need.lease())
        resource.destroy()

    user = lifeguard.Handle(ledger.resource("user", [ledger["need"]]), destroy, needs=[need])
    yield need.close, user.close
