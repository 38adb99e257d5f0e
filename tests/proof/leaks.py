"""Each path through the gate, repeated while references and memory blocks are counted."""

import asyncio
import ctypes
import gc
import sys
import time
import weakref
from contextlib import suppress
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import lifeguard
import lifeguard.audit
from lifeguard import BusyError, CallCancelledError, ClosedError, DestroyError, Handle
from lifeguard._gate import gate
from lifeguard._gate.terms import CALL, CALLBACK
from tests.waiting import in_thread

from .background import Background
from .failure import Failure
from .ledger import LOG

EXERCISES = {}
REPEATS = 40

_clear_caches = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


class Thing:
    def __call__(self, *args, **kwargs):
        return args

    def __leased__(self, lease):
        return self

    def fail(self, *args):
        raise LookupError

    def interrupt(self, *args):
        raise KeyboardInterrupt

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


@exercise
def edges(handle, thing):
    with Handle(thing, thing) as user, handle.share() as other:
        user.need("key", handle)
        with user.lease():
            user.need("key", other)
        with suppress(ValueError):
            other.need("key", user)
        user.need("key", None)
        given = Handle(thing, thing, owner=other, needs=[handle])
        given.keep("key", thing)
        given.transfer(to=user)
    for late in (partial(user.need, "key", handle), partial(user.keep, "key", thing)):
        with suppress(ClosedError):
            late()


@exercise
def kept_for_dependants(handle, thing):
    with Handle(thing, thing, needs=[handle]) as user, user.lease(), handle.share() as other:
        with other.lease(), lifeguard.Lock():
            handle.keep("key", thing)
        replace = lambda _: handle.keep("key", thing)  # noqa: E731
        Handle(thing, replace, needs=[handle]).close()


@exercise
def trees(handle, thing):
    with lifeguard.Scope() as scope:
        first, second = (Handle(thing, thing, owner=scope, needs=[handle]) for _ in range(2))
        Handle(thing, thing, owner=first, needs=[second, first])
        Handle(thing, thing, owner=scope)
        with suppress(TypeError):
            first.__init__(thing, None)
    with Handle(thing, thing) as need, Handle(thing, thing, needs=[need, handle]):
        need.close()
        with suppress(ClosedError):
            Handle(thing, thing, owner=need, needs=[handle])


@exercise
def detach(handle, thing):
    with Handle(thing, thing, owner=handle) as first:
        last = first.share()
        with suppress(BusyError):
            last.detach()
    lease = last.lease(handoff=True)
    with suppress(BusyError):
        last.detach()
    with lease:
        assert last.detach() is thing


@exercise
def failing_destructor(handle, thing):
    with suppress(DestroyError):
        Handle(thing, thing.fail, owner=handle).close()
    Handle(thing, thing.fail, owner=handle, warn=False)


@exercise
def too_little_stack(handle, thing):
    child = Handle(thing, thing)

    def dive():
        try:
            dive()
        except RecursionError:
            child.close()

    dive()


@exercise
def limit(handle, thing):
    with Handle(thing, thing, lock=(one := lifeguard.Limit(1))) as limited:
        with (trunk := limited.lease()), trunk.branch():
            for _ in range(2):
                Handle(thing, thing, lock=one).close(wait=False)
        with one:
            pass
        in_thread(one.__enter__).result()
        one.__exit__(None, None, None)
        lifeguard.guarded(thing)(limited, limited)
        with suppress(RuntimeError):
            one.__exit__(None, None, None)


def _while_in_line(lock, wait, then):
    thread = in_thread(wait)
    while not lock._waiting:
        time.sleep(0)
    then()
    thread.exception()


@exercise
def waiters(handle, thing):
    lock = lifeguard.Lock()

    def block():
        with lock:
            pass

    with Handle(thing, thing, lock=lock) as locked:
        for wait in (locked.lease, block, partial(lifeguard.guarded(thing), locked)):
            _while_in_line(lock, wait, locked.lease().release)
        moved = locked.lease()
        in_thread(moved.__enter__).result()
        moved.release()
        with lock:
            _while_in_line(lock, locked.lease, partial(locked.close, wait=False))


@exercise
def hook_that_needs_the_lock(handle, thing):
    def hook():
        with (lease := locked.lease()):
            lease.branch().release()

    with Handle(thing, thing, lock=lifeguard.Lock()) as locked, locked.lease(on_cancel=hook):
        in_thread(locked.cancel).result()


@exercise
def interrupted_destructor(handle, thing):
    def last_lease_out(use):
        with suppress(KeyboardInterrupt):
            use(child := Handle(thing, thing.interrupt, warn=False), lambda *_: child.close())

    def in_block(child, close):
        with child.lease():
            close()

    last_lease_out(in_block)
    last_lease_out(lambda child, close: lifeguard.guarded(close)(child))
    last_lease_out(lambda child, close: [child.lease(), close()])
    Handle(thing, thing.interrupt, warn=False)


@exercise
def interrupted_hook(handle, thing):
    with (trunk := handle.lease(on_cancel=thing)):
        trunk.cancel()
        with suppress(KeyboardInterrupt):
            trunk.branch(on_cancel=thing.interrupt)
        with suppress(KeyboardInterrupt):
            sys.settrace(thing.interrupt)  # as the gate calls the policy
            trunk.release()
        sys.settrace(None)


@exercise
def turned_away(handle, thing):
    with Handle(thing, thing, lock=(one := lifeguard.Limit(1))) as limited:
        branch = limited.lease().branch()
        waiting = [gate.admit(limited._node, CALL, one) for _ in range(3)]
        for lease in waiting:
            gate.watch(lease, None, thing)
        with lifeguard.deadline(None) as deadline:
            deadline.cancel()
            for enter in (one.__enter__, limited.lease(handoff=True).__enter__):
                with suppress(CallCancelledError):
                    enter()
        assert one._holders()
        limited.close(wait=False)
        branch.release()
    assert gate.admit(limited._node, CALL) is None


@exercise
def diamond(handle, thing):
    with Handle(thing, thing, owner=handle) as root:
        needs = [Handle(thing, thing, needs=[handle]) for _ in range(3)]
        user = Handle(thing, thing, owner=root, needs=needs)
        with suppress(ValueError):
            root.need("key", user)
        for need in needs:
            need.close()
        with suppress(ClosedError):
            Handle(thing, thing, needs=needs)
    with Handle(thing, thing) as source:
        shares = [source.share(), source.share()]
    with shares[0], shares[1], suppress(BusyError):
        shares[0].detach()


@exercise
def rare_calls(handle, thing):
    lifeguard.Lease.__enter__(lease := handle.lease())
    with suppress(TypeError):
        lease.__exit__()
    with handle.share() as share:
        assert weakref.ref(share, thing)() is share
        lifeguard.guarded(thing)(*[share] * 40, key=thing)


@exercise
def request(handle, thing):
    with lifeguard.deadline(None) as deadline:
        lifeguard.call(handle, thing, cancel=thing)
        Handle(thing, thing).close()
        deadline.cancel()
        with suppress(CallCancelledError):
            handle.lease(on_cancel=thing)


@exercise
def slots_call(handle, thing):
    with lifeguard.Slot(version := Handle(thing, thing)) as slot:
        part = Handle(thing, thing, owner=version)
        with (lease := slot.lease(on_cancel=thing)), lease.branch(on_cancel=thing), part.lease():
            lease.cancel()


@exercise
def callback(handle, thing):
    """Without a function pointer, since thousands of those are kept on purpose."""
    with Handle(thing, thing) as source:
        make = partial(gate.Callback, source._node, partial(gate.admit, None, CALLBACK))
        alive, gone = weakref.ref(thing), weakref.ref(Thing())
        for function, instance in [(thing, alive), (thing, gone), (thing.fail, None)]:
            for usual, check in [(tuple, None), (None, None), (None, thing), (None, thing.fail)]:
                target = make(function, instance, thing, thing, usual, check)
                target(thing)
                target(*[thing] * 10)
        with source.share(owner=handle):
            make(partial(source.close, wait=False), None, thing, thing, None, None)()
    target(thing)
    target.retire()
    target(thing)
    gate.Callback(source._node, type(None), thing, None, thing, thing, None, None)()
    gate.Callback(handle._node, thing, thing.fail, None, thing.fail, thing, None, None)()


@exercise
def callback_error_in_a_guarded_call(handle, thing):
    def call(_value, finish):
        gate.caught_here().append(ZeroDivisionError(thing))
        return finish()

    for finish in thing, thing.fail:
        with suppress(ZeroDivisionError):
            lifeguard.guarded(call)(handle, finish)
        with suppress(ZeroDivisionError):
            gate.catching(call, thing, finish=finish)
    lifeguard.guarded(gate.caught_here)()
    gate.caught_here()


@exercise
def last_callback_out(handle, thing):
    source = Handle(thing, thing)
    pin = gate.admit(source._node, CALLBACK)
    in_thread(pin.__enter__).result()
    source.close(wait=False)
    gate.admit(source._node, CALLBACK).release()
    pin.release()
    source.close()


@exercise
def audit(handle, thing):
    with lifeguard.audit.no_leaks(), handle.share() as share, (lease := share.lease()):
        lease.branch().release()
        lifeguard.guarded(thing)(share)


@exercise
def library(handle, thing):
    absolute = lifeguard.guarded(ctypes.CDLL(None)["labs"])
    absolute.restype = absolute.restype
    with Handle(2**40, None) as wide:
        absolute(wide)


@exercise
def what_a_shutdown_asks(handle, thing):
    assert handle._node in gate.nodes()
    with handle.share() as share:
        pass
    gate.abandon(share._node)


@exercise
def task_in_line(handle, thing):
    async def call(locked):
        async with locked.alease():
            await asyncio.sleep(0)

    async def two_calls():
        with Handle(thing, thing, lock=lifeguard.Lock()) as locked:
            await asyncio.gather(call(locked), call(locked))

    asyncio.run(two_calls())


def _leak(handle, thing):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


CONTROLS = {"leaked_reference": _leak, "leaked_object": lambda *_: _leak(None, object())}


def check(name):
    """A leak grows with every repeat, and a cache does not: so the steadiest batch is judged."""
    function, thing = {**EXERCISES, **CONTROLS}[name], Thing()
    catch_up, sys.unraisablehook = Background().catch_up, id
    with Handle(thing, thing) as handle:
        watched = [thing, handle, handle._node, None, True, False, Handle, lifeguard.Lease]

        def measure():
            for _ in range(REPEATS):
                function(handle, thing)
            catch_up()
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
