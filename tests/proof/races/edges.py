"""Races in which an edge comes or goes."""

import ctypes
import gc
from contextlib import suppress
from functools import partial

import lifeguard
from lifeguard import BusyError, ClosedError
from lifeguard._platform.stdlib import has_gil

from .parts import call, close, finish, race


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
def dependant_against_its_needs_close(ledger):
    need = ledger.handle("need")
    user = ledger.handle("user", needs=[need])
    yield need.close, partial(close, ledger, user, "user")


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
def locked_child_against_owners_close(ledger):
    """A child that comes too late, and whose lock is taken, outlasts the pin on its owner."""
    lock, owner, made = lifeguard.Lock(), ledger.handle("owner"), []

    def make():
        try:
            made.append(ledger.handle("child", owner=owner, lock=lock))
        except ClosedError:
            ledger["child"].is_optional = True

    def close_and_unlock():
        owner.close(wait=False)
        held.release()

    with ledger.handle("other", lock=lock) as other:
        held = other.lease()
        yield make, close_and_unlock


@race
def need_against_its_close(ledger):
    user, need = ledger.handle("user"), ledger.handle("need")

    def add():
        with suppress(ClosedError):
            user.need("key", need)
            ledger["user"].depends_on = [ledger["need"]]

    yield add, need.close
    finish(user.lease())
    user.close()


@race
def need_against_the_users_close(ledger):
    user, need = ledger.handle("user"), ledger.handle("need")

    def add():
        with suppress(ClosedError):
            user.need("key", need)
        need.close()

    yield add, partial(close, ledger, user, "user")


@race
def removed_need_against_its_close(ledger):
    user, need = ledger.handle("user"), ledger.handle("need")
    user.need("key", need)
    yield partial(user.need, "key", None), need.close
    ledger.require_destroyed("need")
    user.close()


@race
def replaced_need_against_call(ledger):
    user, old, new = map(ledger.handle, ["user", "old", "new"])
    user.need("key", old)
    old.close()
    pointers = [ledger["old"]]

    def replace():
        pointers.append(ledger["new"])
        user.need("key", new)

    def use():
        with user.lease():
            pointers[-1].call()

    yield use, replace
    if not has_gil():
        gc.collect()  # Python leaves what the call kept for the thread that made it to free
    ledger.require_destroyed("old")
    new.close()
    user.close()


@race
def needs_that_cross(ledger):
    a, b = map(ledger.handle, "ab")
    cycles = []

    def add(user, need):
        try:
            user.need("key", need)
        except ValueError:
            cycles.append(user)

    yield partial(add, a, b), partial(add, b, a)
    ledger.require(len(cycles) == 1, "one of the two needs makes a cycle")
    a.close()
    b.close()


def _transfer(ledger, node, to):
    """Transfer under a lease, as a binding does."""
    with suppress(ClosedError), node.lease():
        node.transfer(to=to)
        ledger[node.name].is_optional = True
        ledger.events.append("(transfer)")


def _require_one_end(ledger, name):
    ends = ledger.events.count("(transfer)") + len(ledger[name].frees)
    ledger.require(ends == 1, f"{name} was transferred or destroyed {ends} times")


@race
def transfer_against_the_new_owners_close(ledger):
    a, heir = map(ledger.handle, ["a", "heir"])
    yield partial(_transfer, ledger, a, heir), partial(close, ledger, heir, "heir")
    ledger.require(a.closed == ("(transfer)" in ledger.events), "close missed a child")
    a.close()
    _require_one_end(ledger, "a")


@race
def transfer_against_the_former_owners_close(ledger):
    former, heir = map(ledger.handle, ["former", "heir"])
    a = ledger.handle("a", owner=former)
    yield partial(_transfer, ledger, a, heir), partial(close, ledger, former, "former")
    heir.close()
    _require_one_end(ledger, "a")


@race
def transfer_against_its_own_close(ledger):
    a, heir = map(ledger.handle, ["a", "heir"])

    def transfer():
        with suppress(ClosedError):
            a.transfer(to=heir)
            ledger["a"].is_optional = True
            ledger.events.append("(transfer)")

    yield transfer, a.close
    heir.close()
    _require_one_end(ledger, "a")


@race
def transferred_need_against_its_close(ledger):
    """The new owner takes on the need, with no moment in which nothing has it."""
    heir, need = map(ledger.handle, ["heir", "need"])
    a = ledger.handle("a", needs=[need])
    _transfer(ledger, a, heir)
    ledger["heir"].depends_on = [ledger["need"]]
    yield a.close, need.close
    heir.close()


@race
def view_against_close(ledger):
    a, memory = ledger.handle("a"), ctypes.create_string_buffer(8)

    def read():
        with suppress(ClosedError):
            view = a.view(8, address=memory)
            ledger["a"].call()
            del view

    yield read, a.close


@race
def dropped_view_against_close(ledger):
    a = ledger.handle("a")
    views = [a.view(8, address=ctypes.create_string_buffer(8))]

    def read():
        ledger["a"].call()
        views.pop()

    yield read, a.close
