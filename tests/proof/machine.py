"""Random graphs and operations, on lifeguard and on a simple model side by side.

The model has no threads and no cleverness: a reference is done once it is closed, has no lease and
nothing that is not done refers to it.
"""

import atexit
import gc
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass, field

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

import lifeguard
from lifeguard import BusyError, ClosedError, DestroyError

from .failure import Failure, in_fork, soon
from .ledger import LOG, Ledger, Resource


class Deliberate(Exception):
    """What the destructors and hooks raise that are meant to."""


@dataclass(eq=False)
class Reference:
    """The model of one handle."""

    name: str
    owner: "Reference | None"
    needs: list
    source: "Reference | None" = None  # of a share: the reference that has the destructor
    is_scope: bool = False
    fails: bool = False
    handle: object = None  # None once dropped
    closed: bool = False
    detached: bool = False
    done: bool = False
    calls: list = field(default_factory=list)

    @property
    def resource(self):
        return self.source or self

    @property
    def edges(self):
        return [other for other in (self.owner, self.source, *self.needs) if other]

    @property
    def has_destructor(self):
        return not (self.source or self.is_scope or self.detached)

    def depends_on(self, other):
        return self is other or any(edge.depends_on(other) for edge in self.edges)

    def is_owned_by(self, other):
        return self is other or (self.owner is not None and self.owner.is_owned_by(other))


@dataclass(eq=False)
class Call:
    reference: Reference
    fails: bool
    lease: object = None
    cancelled: bool = False
    hook_runs: int = 0

    def on_cancel(self):
        self.hook_runs += 1
        if self.fails:
            raise Deliberate


picks = st.integers(0, 11)
flags = st.booleans()
rarely = st.sampled_from([False, False, False, True])


def _pick(items, index):
    return items[-1 - index % len(items)] if items and index is not None else None


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        gc.collect()
        gc.freeze()  # so that passes in this example are quick
        self.ledger = Ledger()
        self.references = []
        self.reported = 0  # destructors' errors that reached a caller
        LOG.clear()
        self.has_forked = False
        self.statuses = lifeguard.StatusKind(
            lambda: self.ledger.resource(f"status {len(self.ledger.resources)}"),
            Resource.destroy,
            Resource.call,
        )

    # The model

    @property
    def held(self):
        return [each for each in self.references if each.handle is not None]

    @property
    def calls(self):
        return [call for each in self.references for call in each.calls]

    def users(self, reference):
        return [each for each in self.references if not each.done and reference in each.edges]

    def settle(self):
        """Finish all that may be finished. Returns those that have a destructor, newest first."""
        finished = []
        for each in reversed(self.references):
            if each.closed and not (each.done or each.calls or self.users(each)):
                each.done = True
                finished += [each] if each.has_destructor else []
        return finished

    def mark(self, tree, cancel):
        for each in tree:
            each.closed = True
            for call in each.calls:
                call.cancelled |= cancel

    def state(self, reference):
        """What `refs` and `destroyed` should be."""
        resource = reference.resource
        family = {each for each in self.references if each.resource is resource}
        users = {user for each in family for user in self.users(each)} - family
        refs = sum(not each.closed for each in family) + len(users)
        return refs, resource.done and not resource.detached

    def is_draining(self):
        """Whether a close has yet to destroy anything, because it still waits for some call."""
        return any(each.closed and each.calls for each in self.references)

    # Making handles

    def add(self, reference, make):
        refused = any(edge and edge.closed for edge in (reference.owner, *reference.needs))
        try:
            reference.handle = make()
        except ClosedError:
            assert refused, "refused for no reason"
            reference.closed = True
            if reference.has_destructor and not self.ledger[reference.name].frees:
                assert any(edge.done for edge in reference.edges), "leaked while its edges live"
                self.ledger[reference.name].is_optional = reference.detached = True
                reference.done = True
        else:
            assert not refused, "got in after close began"
        self.references.append(reference)

    @rule(
        owner=st.none() | picks,
        needs=st.lists(picks, max_size=2),
        fails=rarely,
        hook=st.sampled_from([None, None, "works", "fails"]),
        has_status=flags,
    )
    def make(self, owner, needs, fails, hook, has_status):
        name, owner = str(len(self.references)), _pick(self.held, owner)
        needs = [_pick(self.held, index) for index in needs if self.held]
        reference = Reference(name, owner, needs, fails=fails)
        above = [e for e in self.references if e.has_destructor and reference.depends_on(e)]
        resource = self.ledger.resource(name, [self.ledger[each.name] for each in above])

        def destroy(resource, *status):
            resource.destroy(*status)
            if fails:
                raise Deliberate

        def cancel(resource):
            resource.interrupt()
            users = [each for each in self.references[:] if each.depends_on(reference)]
            self.ledger.require(all(each.closed for each in users), f"{name} is still in use")
            if hook == "fails":
                raise Deliberate

        self.add(
            reference,
            lambda: lifeguard.Handle(
                resource,
                destroy,
                name=name,
                owner=owner and owner.handle,
                needs=[need.handle for need in needs],
                cancel=hook and cancel,
                status=self.statuses if has_status else None,
                warn=False,
            ),
        )

    @rule(owner=st.none() | picks)
    def make_scope(self, owner):
        name, owner = str(len(self.references)), _pick(self.held, owner)
        reference = Reference(name, owner, [], is_scope=True)
        self.add(reference, lambda: lifeguard.Scope(name, owner=owner and owner.handle))

    @precondition(lambda self: self.held)
    @rule(source=picks, owner=st.none() | picks)
    def share(self, source, owner):
        source, owner = _pick(self.held, source), _pick(self.held, owner)
        name = str(len(self.references))
        if source.closed:
            assert _raises(ClosedError, source.handle.share), "a share got in after close began"
        else:
            reference = Reference(name, owner, [], source.resource)
            self.add(
                reference, lambda: source.handle.share(name=name, owner=owner and owner.handle)
            )

    # Calls

    @precondition(lambda self: self.held)
    @rule(which=picks, fails=rarely)
    def lease(self, which, fails):
        call = Call(_pick(self.held, which), fails)
        try:
            call.lease = call.reference.handle.lease(on_cancel=call.on_cancel, handoff=True)
        except ClosedError:
            assert call.reference.closed, "a lease was refused for no reason"
        else:
            assert not call.reference.closed, "a lease got in after close began"
            call.reference.calls.append(call)

    @precondition(lambda self: self.calls)
    @rule(which=picks)
    def branch(self, which):
        trunk = _pick(self.calls, which)
        call = Call(trunk.reference, False, cancelled=trunk.cancelled)
        call.lease = trunk.lease.branch(on_cancel=call.on_cancel, handoff=True)
        call.reference.calls.append(call)

    @precondition(lambda self: self.calls)
    @rule(which=picks, dropped=rarely)
    def release(self, which, dropped):
        call = _pick(self.calls, which)
        lease, call.lease = call.lease, None
        if not dropped:
            with lease as resource:
                resource is None or resource.call()
        del lease
        call.reference.calls.remove(call)

    @precondition(lambda self: self.held)
    @rule(which=picks)
    def cancel(self, which):
        reference = _pick(self.held, which)
        reference.handle.cancel()
        for call in reference.calls:
            call.cancelled = True

    # Endings

    @precondition(lambda self: self.held)
    @rule(which=picks, cancel=flags, wait=flags)
    def close(self, which, cancel, wait):
        root, before = _pick(self.held, which), self.destroyed()
        tree = [each for each in self.references if each.is_owned_by(root)]
        undisturbed = not self.is_draining()
        self.mark(tree, cancel)
        busy = any(each.calls for each in tree)
        finished = self.settle()
        errors = []
        try:
            root.handle.close(cancel=cancel, wait=wait, timeout=0 if busy else None)
        except BusyError:
            assert busy and wait
        except DestroyError as error:
            errors = error.errors
        else:
            assert not (busy and wait), "close did not wait for a lease"
        self.reported += len(errors)
        if undisturbed and not busy:
            assert self.destroyed()[len(before) :] == [each.name for each in finished], "order"
            assert len(errors) == wait * sum(each.fails for each in finished)

    @precondition(lambda self: self.held)
    @rule(which=picks, in_cycle=flags)
    def drop(self, which, in_cycle):
        reference = _pick(self.held, which)
        # What else keeps a handle alive is tested with the core.
        owns = any(each.owner is reference and not each.done for each in self.references)
        in_scope = reference.owner and reference.owner.is_scope
        if not (reference.calls or in_scope or (reference.is_scope and owns)):
            reference.closed = True
            garbage, reference.handle = [reference.handle], None
            if in_cycle:
                garbage.append(garbage)
            del garbage
            gc.collect()

    @precondition(lambda self: self.held)
    @rule(which=picks)
    def detach(self, which):
        reference = _pick(self.held, which)
        resource = reference.resource
        if self.is_draining() or resource.is_scope:
            return
        users = {*self.users(reference), *self.users(resource)} - {reference}
        if reference.closed:
            assert _raises(ClosedError, reference.handle.detach)
        elif users or reference.calls or not (resource is reference or resource.closed):
            assert _raises(BusyError, reference.handle.detach)
        else:
            reference.closed = resource.detached = True
            self.ledger[resource.name].is_optional = True
            self.settle()
            try:
                assert reference.handle.detach() is self.ledger[resource.name]
            except DestroyError:
                raise AssertionError(
                    "detach lost the value to another destructor's error"
                ) from None

    @precondition(lambda self: len(self.references) > 5)
    @rule()
    def shutdown(self):
        before, undisturbed = self.destroyed(), not self.is_draining()
        self.mark(self.references, True)
        finished = self.settle()
        report = lifeguard.shutdown(timeout=0)
        self.reported += len(report.errors)
        busy = [each for each in self.references if each.calls]
        needed = {e.name for e in self.references if any(b.depends_on(e) for b in busy)}
        assert needed <= set(report.abandoned)
        if undisturbed and not busy:
            assert self.destroyed()[len(before) :] == [each.name for each in finished], "order"
            named = [name for name in report.destroyed if name in self.ledger.resources]
            assert named == [each.name for each in finished]
            assert not report.abandoned

    @precondition(lambda self: len(self.references) > 2 and not self.has_forked)
    @rule()
    def fork(self):
        def in_child():
            before = self.ledger.events[:]
            usable = [e.name for e in self.held if not _raises(ClosedError, e.handle.lease)]
            for call in self.calls:
                call.lease.release()
            for each in self.held[::2]:
                with suppress(DestroyError):
                    each.handle.close()
            own = self.ledger.handle("the child's own")
            atexit._run_exitfuncs()
            return self.ledger.events[len(before) :], usable, own.destroyed

        self.has_forked = True
        destroyed, usable, own_destroyed = in_fork(in_child)
        assert destroyed == ["the child's own"] and own_destroyed, "wrong destructors after fork"
        assert not usable, "a lease got in after close began, by fork"

    # Checks

    def destroyed(self):
        return [name for name in self.ledger.events if not name.startswith("status")]

    @invariant()
    def agrees_with_the_model(self):
        self.settle()
        assert not self.ledger.violations, self.ledger.violations
        expected = {each.name for each in self.references if each.done and each.has_destructor}
        assert set(self.destroyed()) <= expected, "destroyed early"
        for each in self.held:
            assert (each.handle.closed, each.handle.leases) == (each.closed, len(each.calls))
        for call in self.calls:
            assert (call.lease.cancelled, call.hook_runs) == (call.cancelled, call.cancelled)
        if not self.is_draining():
            assert soon(lambda: set(self.destroyed()) == expected), "not destroyed"
            for each in self.held:
                assert soon(lambda e=each: (e.handle.refs, e.handle.destroyed) == self.state(e))

    def teardown(self):
        for each in self.references:
            while each.calls:
                each.calls.pop().lease.release()
            each.closed = True
        self.reported += len(lifeguard.shutdown(timeout=None).errors)
        self.ledger.balance()
        assert not self.ledger.violations, self.ledger.violations
        failed = sum(e.fails and bool(self.ledger[e.name].frees) for e in self.references)

        def logged():
            return sum("destructor" in message and "failed" in message for message in LOG[:])

        assert soon(lambda: self.reported + logged() >= failed), "an error was lost"


def _raises(kind, function):
    try:
        function()
    except kind:
        return True
    return False


def run(examples, number, *, shrink=True):
    """Returns the number of examples. `number` is the seed."""
    # Hypothesis looks for what refers to its generator, and cannot see into frozen objects.
    warnings.filterwarnings("ignore", "It looks like `register_random`")
    options = settings(
        max_examples=examples,
        stateful_step_count=40,
        deadline=None,
        database=None,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    try:
        run_machine(seed(number)(Machine), settings=options)
    except Exception as error:
        raise Failure("".join(traceback.format_exception(error, limit=-3))) from None
    return examples
