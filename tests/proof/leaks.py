"""Each path through the gate, repeated while references and memory blocks are counted."""

import asyncio
import ctypes
import gc
import sys
from contextlib import suppress
from itertools import pairwise
from types import SimpleNamespace

import lifeguard
from lifeguard import BusyError, ClosedError, Handle

from .failure import Failure
from .ledger import LOG

EXERCISES = {}
REPEATS = 100

_clear_caches = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


class Thing:
    def __call__(self, *args, **kwargs):
        return args

    def __leased__(self, lease):
        return self

    def fail(self, *args):
        raise LookupError

    __bool__ = fail


def exercise(function):
    EXERCISES[function.__name__] = function
    return function


@exercise
def lease(handle, thing):
    with handle.lease():
        pass
    lease = handle.lease(on_cancel=thing, handoff=True)
    assert lease.value is thing
    lease.release()
    lease.release()


@exercise
def failing_block(handle, thing):
    with suppress(LookupError), handle.lease():
        thing.fail()


@exercise
def released_lease(handle, thing):
    with (lease := handle.lease()):
        pass
    for use in (lambda: lease.value, lease.__enter__, lease.branch, lease.cancel):
        with suppress(ClosedError):
            use()


@exercise
def dropped_lease(handle, thing):
    handle.lease(on_cancel=thing)
    handle.lease(on_cancel=thing).cancel()
    cycle = [handle.lease(on_cancel=lambda: cycle)]
    cycle.append(cycle)


@exercise
def bad_arguments(handle, thing):
    trunk = handle.lease()
    for function in (handle.lease, trunk.branch):
        for options in ({"on_cancel": handle}, {"handoff": thing}, {"other": thing}):
            with suppress(TypeError, LookupError):
                function(**options)
        with suppress(TypeError):
            function(thing)
    with suppress(AttributeError):
        Handle.__new__(Handle).lease()


@exercise
def cancel(handle, thing):
    with (trunk := handle.lease(on_cancel=thing)), trunk.branch(on_cancel=thing.fail):
        handle.cancel()
        trunk.cancel()
        trunk.branch(on_cancel=thing).release()


@exercise
def keep(handle, thing):
    with handle.lease(), handle.lease():
        handle.keep("key", thing)
        handle.keep("key", thing)


@exercise
def close(handle, thing):
    child = Handle(thing, thing, owner=handle, cancel=thing)
    with child.lease(on_cancel=thing):
        child.close(cancel=False)
        with suppress(ClosedError):
            child.lease(on_cancel=thing)


@exercise
def busy_close(handle, thing):
    share = handle.share()
    lease = share.lease(on_cancel=thing, handoff=True)
    with suppress(BusyError):
        share.close(timeout=0)
    lease.release()


@exercise
def dropped_handle(handle, thing):
    Handle(thing, thing, needs=[handle], warn=False)
    cycle = [Handle(thing, thing, owner=handle, warn=False)]
    cycle += [cycle, cycle[0].lease()]


@exercise
def lock(handle, thing):
    with Handle(thing, thing, lock=lifeguard.Lock()) as locked:
        with locked.lease(), locked.lease(handoff=True):
            lifeguard.guarded(thing)(handle, locked)
        locked.lease()


@exercise
def guarded(handle, thing):
    function = lifeguard.guarded(thing)
    function(handle, SimpleNamespace(handle=handle), SimpleNamespace(handle=thing), thing, 1)
    function(handle, key=handle)
    function(*[handle] * 40)
    lifeguard.guarded(lambda value: handle.cancel())(handle)


@exercise
def failing_guarded(handle, thing):
    class Broken:
        handle = property(thing.fail)
        method = lifeguard.guarded(Thing.fail)

    with handle.share() as closed:
        pass
    for arguments in ([handle], [handle, closed], [handle, Broken()], [Handle.__new__(Handle)]):
        with suppress(LookupError, ClosedError, AttributeError):
            lifeguard.guarded(thing.fail)(*arguments)
    with suppress(LookupError):
        Broken().method()


@exercise
def slot(handle, thing):
    with lifeguard.Slot(handle.share()) as slot, slot.lease():
        slot.swap(handle.share())


@exercise
def task(handle, thing):
    async def call():
        with handle.lease(), handle.lease(handoff=True):
            assert handle.leases == 2

    asyncio.run(call())


def _leak(handle, thing):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


CONTROLS = {"leaked_reference": _leak, "leaked_object": lambda *_: _leak(None, object())}


def check(name):
    """A leak grows with every repeat, and a cache does not: so the steadiest batch is judged."""
    function, thing = {**EXERCISES, **CONTROLS}[name], Thing()
    with Handle(thing, thing) as handle:
        watched = [thing, handle, handle._node, None, True, False, Handle, lifeguard.Lease]

        def measure():
            for _ in range(REPEATS):
                function(handle, thing)
            LOG.clear()
            gc.collect()
            gc.collect()  # what the first pass closed
            _clear_caches()
            return [sys.getallocatedblocks(), *map(sys.getrefcount, watched)]

        for label, *counts in zip(
            ["memory blocks", *watched], *[measure() for _ in range(4)], strict=True
        ):
            drift = min((after - before for before, after in pairwise(counts)), key=abs)
            if abs(drift) >= REPEATS // 2:
                raise Failure(f"the count of {label} moves by {drift} in {REPEATS} repeats")
    return f"{4 * REPEATS} repeats"
