"""The operations that Ctrl-C and the collector break in on.

Each makes its handles, yields the function to break in on, and may then check something more.
"""

from contextlib import suppress
from functools import partial

import lifeguard
from lifeguard import BusyError, ClosedError, DestroyError
from tests.waiting import LIMIT, in_thread

from .failure import soon
from .ledger import Ledger, Resource

OPERATIONS = {}


def operation(function):
    OPERATIONS[function.__name__] = function
    return function


class Stage(Ledger):
    """A tree of handles, and other threads that act when this one is about to wait for them."""

    def __init__(self):
        super().__init__()
        self.meanwhile = []
        self.on_a_new_thread = False  # for the operation: one that has not used lifeguard yet
        self.root = self.handle("root")
        self.thread = None  # the one that runs it
        self.options = {}
        self.handles = [self.root]

    def add(self, name, **options):
        self.handles.append(self.handle(name, **{"owner": self.root, **options}))
        return self.handles[-1]

    def tree(self):
        need = self.add("need")
        self.add("user", needs=[need])

    def locked(self, name):
        self.options.setdefault("lock", lifeguard.Lock())
        return self.add(name, **self.options)

    def call_elsewhere(self, handle, **options):
        """Begin a call that another thread will end."""
        lease = handle.lease(handoff=True, **options)
        self.meanwhile.append(partial(_finish, lease))
        return lease

    def let_others_run(self):
        while self.meanwhile:
            on_another_thread(self.meanwhile.pop(0))


def on_another_thread(function):
    return in_thread(function).result(LIMIT)


def _finish(lease):
    with lease as resource:
        resource.call()


def _call(handle, **options):
    with handle.lease(**options) as resource:
        resource.call()


@operation
def lease(stage):
    yield partial(_call, stage.add("a"))


@operation
def lease_on_a_new_thread(stage):
    stage.on_a_new_thread = True
    yield from locked_lease(stage)


@operation
def cancelled_lease(stage):
    a = stage.add("a")

    def cancelled_call():
        with a.lease(on_cancel=stage["a"].interrupt):
            a.cancel()

    yield cancelled_call


@operation
def locked_lease(stage):
    yield (call := partial(_call, stage.locked("a")))
    on_another_thread(call)  # the lock must be free


@operation
def lease_that_waits_for_the_lock(stage):
    a, b = stage.locked("a"), stage.locked("b")
    on_another_thread(lambda: stage.meanwhile.append(b.lease().release))
    yield partial(_call, a)
    on_another_thread(partial(_call, a))


@operation
def lock_block(stage):
    a = stage.locked("a")

    def block():
        with stage.options["lock"]:
            pass

    yield block
    on_another_thread(partial(_call, a))


@operation
def refused_lease(stage):
    a = stage.add("a")
    a.close()

    def refused():
        with suppress(ClosedError):
            _call(a)
            stage.require(False, "a lease got in after close")

    yield refused


@operation
def branch(stage):
    a = stage.add("a")

    def branched_call():
        with (trunk := a.lease()), trunk.branch() as resource:
            resource.call()

    yield branched_call


@operation
def guarded_call(stage):
    function = lifeguard.guarded(lambda a, b: a.call() or b.call())
    yield partial(function, stage.add("a"), stage.locked("b"))


@operation
def last_lease_out(stage):
    stage.tree()
    a = stage.handles[-1]

    def call_that_outlasts_close():
        with a.lease() as resource:
            on_another_thread(partial(stage.root.close, wait=False))
            resource.call()

    yield call_that_outlasts_close


@operation
def close(stage):
    stage.tree()
    yield stage.root.close


@operation
def close_on_a_new_thread(stage):
    stage.on_a_new_thread = True
    yield stage.root.close


@operation
def close_that_waits(stage):
    a = stage.add("a", cancel=Resource.interrupt)
    stage.call_elsewhere(a, on_cancel=stage["a"].interrupt)
    yield stage.root.close


@operation
def close_without_waiting(stage):
    stage.call_elsewhere(stage.add("a"))
    yield partial(stage.root.close, wait=False)


@operation
def close_that_times_out(stage):
    stage.call_elsewhere(stage.add("a"))

    def impatient_close():
        with suppress(BusyError):
            stage.root.close(timeout=0)

    yield impatient_close


@operation
def close_under_its_own_lease(stage):
    a = stage.add("a")

    def call_that_closes():
        with a.lease() as resource:
            stage.root.close()
            resource.call()

    yield call_that_closes


@operation
def close_with_a_lock(stage):
    stage.locked("a")
    yield stage.root.close


@operation
def close_with_a_status(stage):
    kind = lifeguard.StatusKind(partial(stage.resource, "status"), Resource.destroy, Resource.call)
    stage.add("a", status=kind)
    yield stage.root.close


@operation
def close_with_a_failing_destructor(stage):
    def fail(resource):
        resource.destroy()
        raise OSError("cannot flush")

    resource = stage.resource("a", [stage["root"]])
    stage.handles.append(lifeguard.Handle(resource, fail, owner=stage.root))

    def failing_close():
        with suppress(DestroyError):
            stage.root.close()

    yield failing_close


@operation
def close_of_the_last_share(stage):
    with stage.add("a") as a:
        stage.handles.append(a.share())
    yield stage.handles[-1].close


@operation
def close_of_a_scope(stage):
    scope = lifeguard.Scope(owner=stage.root)
    stage.handle("a", owner=scope)
    yield scope.close


@operation
def share(stage):
    a = stage.add("a")
    yield lambda: stage.handles.append(a.share(owner=stage.root))


@operation
def child(stage):
    def make():
        stage.handles.append(lifeguard.Handle(a, Resource.destroy, owner=stage.root, needs=[need]))
        a.is_optional = False

    need = stage.add("need")
    a = stage.resource("a", [stage["root"], stage["need"]])
    a.is_optional = True  # an early interrupt leaves the value with the caller
    yield make


@operation
def latecomer(stage):
    def make():
        with suppress(ClosedError):
            lifeguard.Handle(a, Resource.destroy, needs=[need])

    need = stage.add("need")
    stage.call_elsewhere(need)
    need.close(wait=False)
    a = stage.resource("a", [stage["need"]])
    a.is_optional = True  # it is leaked if an intruder destroys the need first
    yield make


@operation
def detach(stage):
    a = stage.add("a")
    stage["a"].is_optional = True

    def give_away():
        with suppress(BusyError):
            resource = a.detach()
            resource.depends_on = []  # C's business from here on
            resource.destroy()

    yield give_away


@operation
def need(stage):
    old, new, user = map(stage.add, ["old", "new", "user"])
    user.need("key", old)
    old.close()
    yield partial(user.need, "key", new)


@operation
def transfer(stage):
    heir, need = stage.add("heir"), stage.add("need")  # the need is newer, so it would go first
    a = stage.add("a", needs=[need])
    stage["a"].is_optional = True

    def give_away():
        a.transfer(to=heir)
        stage["heir"].depends_on.append(stage["need"])
        a.close()

    yield give_away


@operation
def refused_transfer_of_a_need(stage):
    heir, need = stage.add("heir"), stage.add("need")
    a = stage.add("a", needs=[need])
    stage["a"].is_optional = True
    a.transfer(to=heir)
    stage["heir"].depends_on.append(stage["need"])

    def refused():
        with suppress(ValueError):
            need.transfer(to=a)

    yield refused


@operation
def transfer_from_a_closed_owner(stage):
    heir, share = stage.add("heir", owner=None), stage.add("a").share()
    stage["a"].is_optional = True
    stage.handles.append(share)
    stage.root.close()
    yield partial(share.transfer, to=heir)
    if stage.root.refs:  # the transfer did not happen
        share.close()


@operation
def keep(stage):
    a = stage.add("a")
    a.keep("key", bytearray())
    stage.call_elsewhere(a)
    yield partial(a.keep, "key", bytearray())


@operation
def limited_lease(stage):
    stage.options["lock"] = lifeguard.Limit(1)
    yield from lease_that_waits_for_the_lock(stage)


@operation
def deferred_destructor(stage):
    a, b = stage.locked("a"), stage.locked("b")

    def call_that_outlasts_close():
        with a.lease():
            on_another_thread(partial(b.close, wait=False))

    yield call_that_outlasts_close
    on_another_thread(partial(_call, a))


@operation
def close_that_defers(stage):
    stage.locked("a")
    b = stage.add("b", owner=None, **stage.options)
    on_another_thread(lambda: stage.meanwhile.append(b.lease().release))
    yield partial(stage.root.close, wait=False)
    is_free = soon(lambda: not stage.options["lock"]._holders())  # an errand takes it for a moment
    stage.require(is_free, "the lock was left held")


@operation
def call(stage):
    a = stage.add("a")
    yield partial(lifeguard.call, a, Resource.call, cancel=Resource.interrupt)


@operation
def swap(stage):
    slot = lifeguard.Slot(old := stage.add("old"))
    yield partial(slot.swap, stage.add("new"))
    with slot.lease() as current:
        stage.require(old.closed or current.name == "old", "the old version is open")


@operation
def shutdown(stage):
    stage.tree()
    stage.add("other", owner=None)
    yield lifeguard.shutdown


@operation
def shutdown_that_waits(stage):
    stage.call_elsewhere(stage.add("a", cancel=Resource.interrupt))
    yield lifeguard.shutdown


@operation
def shutdown_that_times_out(stage):
    stage.call_elsewhere(stage.add("a"))
    stage.add("other", owner=None)
    yield partial(lifeguard.shutdown, timeout=0)
