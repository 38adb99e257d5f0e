"""The races that the scheduler explores.

Each makes its handles, yields the functions to run at once, and then checks or tidies what is left.
The ledger checks the rest: every resource is destroyed exactly once, and never early.
"""

import gc
import io
import sysconfig
import weakref
from contextlib import redirect_stderr, suppress
from functools import partial

import lifeguard
from lifeguard import BusyError, ClosedError, DestroyError
from lifeguard._core import exit, node, options, state
from lifeguard._gate import _python

from .ledger import LOG, Resource
from .scheduler import HEAP, Bell, pause, step

RACES = {}
GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")


def race(function):
    RACES[function.__name__] = function
    return function


def call(ledger, handle, **options):
    """Lease and call, unless refused."""
    was_closed = handle.closed
    with suppress(ClosedError), handle.lease(**options) as resource:
        ledger.require(not was_closed, f"a lease got into {handle.name} after close began")
        resource.call()
        ledger.events.append(f"(call on {handle.name})")


def finish(lease):
    """Make the call that a lease was taken for."""
    with lease as resource:
        resource.call()


def close(ledger, handle, *then_destroyed, **options):
    handle.close(**options)
    ledger.require_destroyed(*then_destroyed)


def collect(garbage):
    """Drop what a list holds, as part of a cycle."""
    garbage.append([*garbage])
    garbage[-1].append(garbage[-1])
    step(HEAP, None, True)
    garbage.clear()
    gc.collect(0)


class OnCancel:
    """An `on_cancel` that must run at most once, and not after `end()`."""

    def __init__(self, resource):
        self.resource = resource
        self.runs = []
        self.ends = []

    def __call__(self):
        ledger = self.resource.ledger
        ledger.require(not self.runs, "on_cancel ran twice")
        self.runs.append(None)
        self.resource.interrupt()
        ledger.require(not self.ends, "on_cancel ran after its lease had ended")
        ledger.events.append("(on_cancel)")

    def end(self):
        self.ends.append(None)


class EndlessCall:
    """Ends only if it is interrupted. An interrupt that comes too early is lost, as SQLite's is."""

    def __init__(self):
        self.listening = []

    def run(self, lease):
        with lease as resource, resource.in_call():
            self.listening.append(bell := Bell())
            bell.get()

    def interrupt(self, resource):
        resource.interrupt()
        for bell in self.listening[:]:
            bell.put()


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
def dependant_against_its_needs_close(ledger):
    need = ledger.handle("need")
    user = ledger.handle("user", needs=[need])
    yield need.close, partial(close, ledger, user, "user")


@race
def child_against_owners_close(ledger):
    owner, made = ledger.handle("owner"), []

    def make():
        was_closed = owner.closed
        try:
            made.append(ledger.handle("child", owner=owner))
        except ClosedError:
            ledger["child"].is_optional = True  # leaked, if its owner's destructor had begun
        else:
            ledger.require(not was_closed, "a child got in after close began")

    yield make, partial(close, ledger, owner, "owner")
    ledger.require(all(child.destroyed for child in made), "close missed a child")


@race
def child_under_a_lease_against_close(ledger):
    owner, made = ledger.handle("owner"), []
    lease = owner.lease(handoff=True)

    def make():
        with lease, suppress(ClosedError):
            made.append(ledger.handle("child", owner=owner))

    yield make, partial(close, ledger, owner, "child", "owner", cancel=False)


@race
def share_against_last_close(ledger):
    a, shares = ledger.handle("a"), []

    def share():
        was_closed = a.closed
        with suppress(ClosedError):
            shares.append(a.share())
            ledger.require(not was_closed, "a share got in after close began")

    yield share, a.close
    for each in shares:
        finish(each.lease())
        each.close()


@race
def share_of_a_share_against_last_close(ledger):
    with ledger.handle("a") as a:
        last, shares = a.share(), []

    def share():
        with suppress(ClosedError):
            shares.append(last.share())

    yield share, last.close
    for each in shares:
        finish(each.lease())
        each.close()


@race
def last_two_shares(ledger):
    with ledger.handle("a") as a:
        shares = [a.share(), a.share()]
    yield [share.close for share in shares]


@race
def cancel_hook_against_destructor(ledger):
    a = ledger.handle("a", cancel=Resource.interrupt)
    yield partial(finish, a.lease(handoff=True)), partial(a.close, wait=False)


@race
def cancel_hook_against_waiting_close(ledger):
    endless = EndlessCall()
    a = ledger.handle("a", cancel=endless.interrupt)

    def call_unless_refused():
        with suppress(ClosedError):
            endless.run(a.lease())

    yield call_unless_refused, partial(close, ledger, a, "a")


@race
def on_cancel_against_release(ledger):
    a, on_cancel = ledger.handle("a"), OnCancel(ledger["a"])
    lease = a.lease(on_cancel=on_cancel, handoff=True)

    def release():
        lease.release()
        on_cancel.end()

    yield release, a.cancel
    a.close()


@race
def on_cancel_against_close(ledger):
    a, on_cancel = ledger.handle("a"), OnCancel(ledger["a"])

    def cancellable_call():
        call(ledger, a, on_cancel=on_cancel)
        on_cancel.end()

    yield cancellable_call, partial(close, ledger, a, "a")


@race
def two_releases_against_on_cancel(ledger):
    a, on_cancel = ledger.handle("a"), OnCancel(ledger["a"])
    lease = a.lease(on_cancel=on_cancel, handoff=True)

    def release():
        lease.release()
        on_cancel.end()

    yield release, release, lease.cancel
    a.close()


@race
def branch_against_close(ledger):
    """Close must cancel the branch, which outlives its trunk and ends in no other way."""
    a = ledger.handle("a")
    trunk, cancelled = a.lease(handoff=True), Bell()

    def branch():
        with trunk:
            lease = trunk.branch(on_cancel=cancelled.put)
        with lease as resource, resource.in_call():
            cancelled.get()

    yield branch, partial(close, ledger, a, "a")


@race
def branch_against_cancel_hook(ledger):
    endless = EndlessCall()
    a = ledger.handle("a", cancel=endless.interrupt)
    trunk = a.lease(handoff=True)

    def branch():
        with trunk:
            lease = trunk.branch()
        endless.run(lease)

    yield branch, partial(close, ledger, a, "a")


@race
def branch_against_last_release(ledger):
    a = ledger.handle("a")
    trunk = a.lease(handoff=True)
    a.close(cancel=False, wait=False)

    def branch():
        with suppress(ClosedError):
            finish(trunk.branch())

    yield branch, trunk.release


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
def collection_against_locked_call(ledger):
    lock = lifeguard.Lock()
    a, garbage = ledger.handle("a", lock=lock), [ledger.handle("b", lock=lock)]
    yield partial(collect, garbage), partial(call, ledger, a)
    ledger.require_destroyed("b")
    a.close()


@race
def swap_against_lease(ledger):
    slot, new = lifeguard.Slot(ledger.handle("old")), ledger.handle("new")
    yield lambda: finish(slot.lease()), partial(slot.swap, new)
    ledger.require_destroyed("old")
    slot.close()


@race
def swap_against_close(ledger):
    slot, new = lifeguard.Slot(ledger.handle("old")), ledger.handle("new")

    def swap():
        try:
            slot.swap(new)
        except ClosedError:
            ledger.require(not new.closed, "a failed swap closed the new version")
            new.close()

    yield swap, partial(close, ledger, slot, "old")


@race
def two_swaps(ledger):
    slot = lifeguard.Slot(ledger.handle("old"))
    yield [partial(slot.swap, ledger.handle(name)) for name in "ab"]
    ledger.require(len(ledger.events) == 2, "two versions are still open")
    slot.close()


@race
def two_calls_under_one_lock(ledger):
    lock = lifeguard.Lock()
    handles = [ledger.handle(name, lock=lock) for name in "ab"]
    yield [partial(call, ledger, handle) for handle in handles]
    for handle in handles:
        handle.close()


@race
def destructor_against_locked_call(ledger):
    lock = lifeguard.Lock()
    a, b = (ledger.handle(name, lock=lock) for name in "ab")
    yield partial(call, ledger, a), partial(close, ledger, b, "b")
    a.close()


@race
def locked_lease_against_close(ledger):
    a = ledger.handle("a", lock=lifeguard.Lock())
    yield partial(call, ledger, a), partial(close, ledger, a, "a")


@race
def detach_against_lease(ledger):
    a = ledger.handle("a")

    def detach():
        with suppress(BusyError):
            a.detach().destroy()  # as C would

    yield partial(call, ledger, a), detach
    ledger.require(a.closed == bool(ledger["a"].frees), "a failed detach changed something")
    a.close()


@race
def detach_against_close(ledger):
    a = ledger.handle("a")

    def detach():
        with suppress(BusyError, ClosedError):
            a.detach().destroy()

    yield detach, a.close


@race
def detach_against_share(ledger):
    a, shares = ledger.handle("a"), []

    def detach():
        with suppress(BusyError):
            a.detach().destroy()

    def share():
        with suppress(ClosedError):
            shares.append(a.share())

    yield detach, share
    for each in shares:
        finish(each.lease())
        each.close()
    a.close()


@race
def lease_against_shutdown(ledger):
    a = ledger.handle("a")

    def shut_down():
        report = lifeguard.shutdown(timeout=None)
        ledger.require((report.destroyed, report.abandoned) == (["a"], []), f"wrong: {report}")

    yield partial(call, ledger, a), shut_down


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
def destructor_on_another_thread(ledger):
    place = options.Background(lambda: False)
    owner = ledger.handle("owner")
    child = ledger.handle("child", owner=owner, destroy_on=place)
    yield partial(child.close, wait=False), partial(close, ledger, owner, "child", "owner")


@race
def destructor_that_leases_its_need(ledger):
    need = ledger.handle("need")

    def destroy(resource):
        finish(need.lease())
        resource.destroy()

    user = lifeguard.Handle(ledger.resource("user", [ledger["need"]]), destroy, needs=[need])
    yield need.close, user.close


class Buffer:
    pass


@race
def keep_against_call(ledger):
    a, pointers = ledger.handle("a"), []

    def install():
        buffer = Buffer()
        pointers.append(weakref.ref(buffer))
        a.keep("buffer", buffer)

    def read():
        with a.lease():
            ledger.require(pointers[-1]() is not None, "a kept object died during a call")

    install()
    yield read, install
    a.close()


@race
def keep_against_on_cancel(ledger):
    a, buffer = ledger.handle("a"), Buffer()
    old = weakref.ref(buffer)
    a.keep("buffer", buffer)
    del buffer

    def on_cancel():
        step(HEAP, None, True)
        ledger.require(old() is not None, "a kept object died during on_cancel")

    lease = a.lease(on_cancel=on_cancel, handoff=True)
    a.keep("buffer", Buffer())
    yield lease.cancel, lease.release, partial(a.keep, "buffer", Buffer())
    a.close()


def _under_a_lock(ledger, make_threads):
    """Whatever happens to a lease on a locked handle, the lock is free once it has ended."""
    lock = lifeguard.Lock()
    a = ledger.handle("a", lock=lock)
    yield make_threads(a)
    ledger.require(not lock._tickets, "the lock outlived its lease")
    ledger.require(not _python._baggage, "something outlived its lease")
    a.close(wait=False)


@race
def keep_against_releasing_a_lock(ledger):
    def threads(a):
        a.keep("buffer", bytearray())
        return a.lease().release, partial(a.keep, "buffer", bytearray())

    yield from _under_a_lock(ledger, threads)


@race
def release_against_taking_the_lock(ledger):
    def threads(a):
        lease = a.lease(handoff=True)

        def enter():
            with suppress(ClosedError), lease:
                pass

        return enter, lease.release

    yield from _under_a_lock(ledger, threads)


@race
def release_against_waiting_for_the_lock(ledger):
    lock = lifeguard.Lock()
    a = ledger.handle("a", lock=lock)
    lease = a.lease(handoff=True)

    def enter():
        with suppress(ClosedError), lease:
            ledger.require(False, "a lease was entered without its lock")

    with lock:
        yield enter, lease.release
    a.close()


@race
def two_releases_of_a_lock(ledger):
    yield from _under_a_lock(ledger, lambda a: [a.lease().release] * 2)


@race
def view_against_release(ledger):
    class Engine:
        def __leased__(self, lease):
            return "view"

    slot = lifeguard.Slot(lifeguard.Handle(Engine(), None))
    lease = slot.lease()

    def read():
        with suppress(ClosedError):
            ledger.require(lease.value == "view", "a slot's lease gave the raw value")

    yield read, lease.release
    slot.close()


@race
def share_of_a_slot_against_swap(ledger):
    slot, new = lifeguard.Slot(ledger.handle("old")), ledger.handle("new")

    def call_current():
        with slot.current() as share:
            finish(share.lease())

    yield call_current, partial(slot.swap, new)
    ledger.require_destroyed("old")
    slot.close()


@race
def queued_locked_call_against_close(ledger):
    a = ledger.handle("a", lock=lifeguard.Lock())
    yield partial(finish, a.lease(handoff=True)), partial(close, ledger, a, "a")


@race
def close_under_the_lock_against_lease(ledger):
    lock = lifeguard.Lock()
    a = ledger.handle("a", lock=lock)

    def locked_close():
        with lock:
            a.close()

    yield partial(call, ledger, a), locked_close


@race
def close_under_the_lock_against_child(ledger):
    lock, scope = lifeguard.Lock(), lifeguard.Scope()

    def make():
        try:
            ledger.handle("child", owner=scope, lock=lock)
        except ClosedError:
            ledger["child"].is_optional = True

    def locked_close():
        with lock:
            scope.close()

    yield make, locked_close


@race
def guarded_calls_that_cross(ledger):
    a, b = (ledger.handle(name, lock=lifeguard.Lock()) for name in "ab")
    both = lifeguard.guarded(lambda first, second: first.call() or second.call())
    yield partial(both, a, b), partial(both, b, a)
    a.close()
    b.close()


def _against_exit(ledger, work, timeout=None):
    """The interpreter may freeze a daemon thread anywhere once the exit hook has returned."""

    def daemon():
        with suppress(SystemExit):
            work()

    def run_exit():
        with redirect_stderr(io.StringIO()) as stderr:
            exit.run_exit()
        for each in ledger.resources.values():
            each.is_optional |= repr(each.name) in stderr.getvalue()
            ledger.require(each.is_optional or not each.calls, "a call is left")
        ledger.events.append("(exit)")

    lifeguard.set_exit_timeout(timeout)
    yield daemon, run_exit
    ledger.require(ledger.events[-1] == "(exit)", f"{ledger.events[-1]} came after the exit")
    state.process.exiting, state.process.halted = None, False
    node.PROCESS.holds.clear()


@race
def lease_against_exit(ledger):
    a = ledger.handle("a")
    yield from _against_exit(ledger, lambda: finish(a.lease()))


@race
def release_against_the_exit_deadline(ledger):
    a = ledger.handle("a")
    yield from _against_exit(ledger, partial(finish, a.lease(handoff=True)), timeout=1)


@race
def new_handle_against_exit(ledger):
    handles = []

    def make_and_call():
        resource = ledger.resource("a")
        resource.is_optional = True  # leaked, if it comes too late
        handles.append(lifeguard.Handle(resource, Resource.destroy))
        resource.is_optional = False
        finish(handles[0].lease())

    yield from _against_exit(ledger, make_and_call)


@race
def close_against_exit(ledger):
    yield from _against_exit(ledger, ledger.handle("a").close)
