"""Random graphs and operations, on lifeguard and on the model of `model.py` side by side.

Other threads only wait, for a place in the Limit or inside a callback, and each step ends when they
stand still. Work that lifeguard gives to a new thread is done at the end of the step.
"""

import atexit
import ctypes
import gc
import signal
import sys
import threading
import traceback
import warnings
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

import lifeguard
from lifeguard import BusyError, ClosedError, DestroyError
from lifeguard._gate import gate, invariants
from lifeguard._gate.terms import DONE, MOST_OVERLAPS
from tests.waiting import LIMIT, in_thread, until

from .background import Background
from .failure import Failure, in_fork
from .ledger import LOG, Ledger, Resource
from .model import PLACES, Lease, Model, Reference
from .patching import forget_nodes, never_look_again

_MEMORY = ctypes.create_string_buffer(8)
_PROTOTYPE = ctypes.CFUNCTYPE(None)


class Deliberate(Exception):
    """What the destructors and hooks raise that are meant to."""


picks = st.integers(0, 11)
flags = st.booleans()
rarely = st.sampled_from([False, False, False, True])
with_handles = precondition(lambda self: self.model.held)
with_calls = precondition(lambda self: self.model.calls)


def _pick(items, index):
    return items[-1 - index % len(items)] if items and index is not None else None


def _is_tangled(needs, heirs):
    """Whether an heir cannot take on a need, as that depends on it. The core's tests have this."""
    return any(heir in need.above()[1:] for need in needs if need for heir in heirs)


def _on_cancel(call):
    call.hook_runs += 1
    if call.fails:
        raise Deliberate


class Machine(RuleBasedStateMachine):
    def __init__(self, catch_up):
        super().__init__()
        self.catch_up = catch_up
        gc.collect()
        gc.freeze()  # so that passes in this example are quick
        LOG.clear()
        self.model = Model()
        self.ledger = Ledger()
        self.reported = 0  # destructors' errors that reached a caller
        self.has_forked = False
        self.limit = lifeguard.Limit(PLACES)
        self.slot = self.version = None
        self.versions = []
        self.callbacks = SimpleQueue()  # each that begins puts the event that ends it
        self.statuses = lifeguard.StatusKind(
            lambda: self.ledger.resource(f"status {len(self.ledger.resources)}"),
            Resource.destroy,
            Resource.call,
        )

    def pick(self, index):
        """Mostly an open handle, or most steps would only be refused."""
        held = self.model.held
        still_open = [each for each in held if not each.closed]
        return _pick(still_open if still_open and (index or 0) < 9 else held, index)

    def new(self, *args, **options):
        return Reference(str(len(self.model.references)), *args, **options)

    def destroyed(self):
        return [name for name in self.ledger.events if not name.startswith("status")]

    # Making handles

    def add(self, reference, make):
        refused = any(edge and edge.closed for edge in (reference.owner, *reference.needs))
        before = set(gate.nodes())
        try:
            reference.handle = make()
        except ClosedError:
            assert refused, "refused for no reason"
            reference.closed = True
            gone = [each for edge in reference.edges if edge.done for each in edge.above()]
            if reference.has_destructor and not all(each.is_scope for each in gone):
                self.ledger[reference.name].is_optional = reference.detached = True
        else:
            assert not refused, "got in after close began"
        reference.node = next(iter(set(gate.nodes()) - before), None)
        reference.done = reference.node is None
        self.model.references.append(reference)

    @initialize(owners=st.lists(st.none() | picks, min_size=1, max_size=4), is_limited=flags)
    def begin(self, owners, is_limited):
        for owner in owners:
            self.make(owner, [], False, None, False, is_limited)

    @rule(
        owner=st.none() | picks,
        needs=st.lists(picks, max_size=2),
        fails=rarely,
        hook=st.sampled_from([None, None, "works", "fails"]),
        has_status=flags,
        is_limited=rarely,
    )
    def make(self, owner, needs, fails, hook, has_status, is_limited):
        owner, needs = self.pick(owner), [self.pick(index) for index in needs if self.model.held]
        reference = self.new(owner, needs, fails=fails, is_limited=is_limited)
        name, ledger = reference.name, self.ledger

        def destroy(resource, *status):
            resource.depends_on = [
                ledger[e.name] for e in reference.above()[1:] if e.has_destructor
            ]
            resource.destroy(*status)
            ledger.require(not (is_limited and self.model.is_full), f"{name} had no place")
            if fails:
                raise Deliberate

        def cancel(resource):
            resource.interrupt()
            users = [each for each in self.model.references if reference in each.above()]
            ledger.require(all(each.closed for each in users), f"{name} is still in use")
            if hook == "fails":
                raise Deliberate

        self.add(
            reference,
            lambda: lifeguard.Handle(
                ledger.resource(name),
                destroy,
                name=name,
                owner=owner and owner.handle,
                needs=[need.handle for need in needs],
                cancel=hook and cancel,
                status=self.statuses if has_status else None,
                lock=self.limit if is_limited else None,
                warn=False,
            ),
        )

    @rule(owner=st.none() | picks)
    def make_scope(self, owner):
        owner = self.pick(owner)
        scope = self.new(owner, [], is_scope=True)
        self.add(scope, lambda: lifeguard.Scope(scope.name, owner=owner and owner.handle))

    @with_handles
    @rule(source=picks, owner=st.none() | picks)
    def share(self, source, owner):
        source, owner = self.pick(source), self.pick(owner)
        if source.closed:
            assert _raises(ClosedError, source.handle.share), "a share got in after close began"
        else:
            new = self.new(owner, [], source.resource, is_limited=source.is_limited)
            self.add(new, lambda: source.handle.share(name=new.name, owner=owner and owner.handle))

    @with_handles
    @rule(which=picks)
    def view(self, which):
        source = self.pick(which)
        view = self.new(None, [source], is_view=True)
        self.add(view, lambda: source.handle.view(8, address=_MEMORY))

    @precondition(lambda self: self.model.views)
    @rule(which=picks)
    def drop_view(self, which):
        view = _pick(self.model.views, which)
        view.closed, view.handle = True, None

    # Edges

    def relink(self, reference, other, change, change_model):
        if reference.done or (other and other.closed):
            assert _raises(ClosedError, change), "an edge got in after close began"
        elif other and reference.resource in other.above():
            assert _raises(ValueError, change), "a cycle got in"
        else:
            change_model()
            change()

    @with_handles
    @rule(which=picks, key=flags, other=st.none() | picks)
    def need(self, which, key, other):
        reference, other = self.pick(which), self.pick(other)
        change = partial(reference.handle.need, key, other and other.handle)
        change_model = partial(self.model.need, reference.resource, key, other)
        if not _is_tangled([other], reference.heirs):
            self.relink(reference, other, change, change_model)

    @with_handles
    @rule(which=picks, other=picks, leased=picks)
    def remove_a_need_during_a_call(self, which, other, leased):
        self.need(which, True, other)
        self.agrees_with_the_model()
        self.lease(leased, False)
        self.agrees_with_the_model()
        self.need(which, True, None)

    @with_handles
    @rule(which=picks, to=picks)
    def transfer(self, which, to):
        reference, to = self.pick(which), self.pick(to)
        resource, heirs = reference.resource, [to.resource, *to.heirs]

        def change_model():
            self.model.transfer(resource, to)
            self.ledger[resource.name].is_optional = True

        is_passed_on = any(resource in heir.keyed_needs for heir in heirs)
        if not (resource.is_scope or is_passed_on or _is_tangled(resource.all_needs, heirs)):
            self.relink(
                reference, to, partial(reference.handle.transfer, to=to.handle), change_model
            )

    # Calls

    def take(self, call, lease):
        """A place in the Limit is asked for on another thread, which may have to wait."""
        reference, on_cancel = call.reference, partial(_on_cancel, call)
        if reference.closed:
            assert _raises(ClosedError, lease), "a lease got in after close began"
        elif reference.is_limited:
            waiting = self.limit._waiting
            call.thread = in_thread(lease, on_cancel=on_cancel)
            until(lambda: call.thread.done() or self.limit._waiting > waiting)
            self.model.line.append(call)
        else:
            call.lease = lease(on_cancel=on_cancel, handoff=True)
            reference.calls.append(call)

    @with_handles
    @rule(which=picks, fails=rarely)
    def lease(self, which, fails):
        reference = self.pick(which)
        self.take(Lease(reference, fails), reference.handle.lease)

    @precondition(lambda self: any(e.is_limited and not e.closed for e in self.model.held))
    @rule(which=picks)
    def crowd_the_limit(self, which):
        reference = _pick([e for e in self.model.held if e.is_limited and not e.closed], which)
        for _ in range(PLACES):
            self.take(Lease(reference), reference.handle.lease)
            self.move_the_line()

    @with_calls
    @rule(which=picks)
    def branch(self, which):
        trunk = _pick(self.model.calls, which)
        call = Lease(trunk.reference, place=trunk.place, cancelled=trunk.cancelled)
        call.lease = trunk.lease.branch(on_cancel=partial(_on_cancel, call), handoff=True)
        call.reference.calls.append(call)
        self.model.branch(trunk, call)

    @with_calls
    @rule(which=picks, dropped=rarely)
    def release(self, which, dropped):
        call = _pick(self.model.calls, which)
        lease, call.lease, call.is_held = call.lease, None, False
        call.reference.calls.remove(call)
        if not dropped:
            with lease as resource:
                resource is None or resource.call()

    @with_handles
    @rule(which=picks, owned=flags)
    def cancel(self, which, owned):
        reference = self.pick(which)
        reference.handle.cancel(owned=owned)
        for each in self.model.tree(reference) if owned else [reference]:
            for call in each.calls:
                call.cancelled = True

    @with_handles
    @rule(which=picks)
    def call_back(self, which):
        """C calls back on a thread of its own, and stays there."""
        reference, callbacks = _pick(self.model.held, which), self.callbacks
        pinned = reference.resource
        while pinned.done and pinned.transferred:
            pinned = pinned.owner.resource
        if pinned.detached or (reference.done and not reference.pointer):
            return
        if pinned.callbacks == MOST_OVERLAPS:  # a later one may be refused
            return

        def function():
            callbacks.put(end := threading.Event())
            end.wait()

        reference.pointer = reference.pointer or reference.handle.callback(_PROTOTYPE, function)
        pin = Lease(pinned, thread=in_thread(reference.pointer))
        until(lambda: pin.thread.done() or not callbacks.empty())
        assert pin.thread.done() == pinned.done, "a callback must run until the destructor has"
        if not pinned.done:
            pin.lease = callbacks.get()
            pinned.pins.append(pin)
            pinned.callbacks += 1

    @precondition(lambda self: self.model.pins)
    @rule(which=picks)
    def return_from_callback(self, which):
        pin, before = _pick(self.model.pins, which), self.destroyed()
        pin.reference.pins.remove(pin)
        pin.is_held = False
        pin.lease.set()
        pin.thread.result(LIMIT)
        assert self.destroyed() == before, "a destructor ran inside a callback"

    # The slot

    @with_handles
    @rule(which=picks)
    def swap(self, which):
        new, old = self.pick(which), self.version
        swap = partial(self.slot.swap if old else lifeguard.Slot, new.handle)
        new.retires |= not new.closed
        if new.closed:
            assert _raises(ClosedError, swap)
        elif old is None:
            self.slot, self.version, self.versions = swap(), new, [new]
        elif any(map(new.is_owned_by, self.versions)):
            assert _raises(ValueError, swap)
        else:
            self.version = new
            self.versions.append(new)
            self.model.mark_gracefully(old, self.model.tree(old))
            assert swap() is old.handle

    @precondition(lambda self: self.version and not self.version.is_limited)
    @rule()
    def lease_the_slot(self):
        """Not in line: a swap would send it on to the new version at a moment of its own."""
        self.take(Lease(self.version), self.slot.lease)

    # Endings

    @with_handles
    @rule(which=picks, cancel=flags, wait=flags)
    def close(self, which, cancel, wait):
        root, before, model = _pick(self.model.held, which), self.destroyed(), self.model
        tree = model.tree(root)
        if cancel:
            model.mark(tree)
        else:
            model.mark_gracefully(root, tree)
        busy, is_plain = any(each.leases for each in tree), not model.is_waiting
        errors = []
        try:
            root.handle.close(cancel=cancel, wait=wait, timeout=None if is_plain else 0)
        except BusyError:
            assert wait and (busy or model.is_full), "close waited for no reason"
        except DestroyError as error:
            errors = error.errors
        else:
            assert not (busy and wait), "close did not wait for a lease"
        self.reported += len(errors)
        if is_plain:
            finished = model.settle()
            assert self.destroyed()[len(before) :] == [each.name for each in finished], "order"
            assert len(errors) == wait * sum(each.fails for each in finished)

    @with_handles
    @rule(which=picks, in_cycle=flags)
    def drop(self, which, in_cycle):
        reference, model = self.pick(which), self.model
        # What else keeps a handle alive is tested with the core.
        owns = any(each.owner is reference and not each.done for each in model.references)
        in_scope = reference.owner and reference.owner.is_scope
        is_used = reference.calls or reference in [self.version, *(e.reference for e in model.line)]
        if not (is_used or in_scope or (reference.is_scope and owns)):
            reference.closed = True
            garbage, reference.handle = [reference.handle], None
            if in_cycle:
                garbage.append(garbage)
            del garbage
            gc.collect()

    @with_handles
    @rule(which=picks)
    def detach(self, which):
        reference, model = self.pick(which), self.model
        resource = reference.resource
        if resource.is_scope:
            return
        users = {*model.users(reference), *model.users(resource)} - {reference}
        is_leased = reference.leases or resource.leases
        if reference.closed:
            assert _raises(ClosedError, reference.handle.detach)
        elif users or is_leased or not (resource is reference or resource.closed):
            assert _raises(BusyError, reference.handle.detach)
        elif not model.is_full:  # it would wait for a place to destroy what it frees
            reference.closed = resource.detached = True
            resource.transferred = False
            self.ledger[resource.name].is_optional = True
            assert reference.handle.detach() is self.ledger[resource.name]

    @precondition(lambda self: len(self.model.references) > 7 and not self.model.views)
    @rule()
    def shutdown(self):
        before, model = self.destroyed(), self.model
        model.mark(model.references)
        report = lifeguard.shutdown(timeout=0)
        self.reported += len(report.errors)
        needed = {e.name for each in model.references if each.leases for e in each.above()}
        assert needed <= set(report.abandoned)
        if not model.is_waiting:
            finished = [each.name for each in model.settle()]
            assert self.destroyed()[len(before) :] == finished, "order"
            assert [name for name in report.destroyed if name in self.ledger.resources] == finished
            assert not report.abandoned

    @precondition(lambda self: len(self.model.references) > 4 and not self.has_forked)
    @rule()
    def fork(self):
        def in_child():
            signal.alarm(LIMIT)
            before, held = self.ledger.events[:], self.model.held
            lease = {each.name: partial(each.handle.lease, handoff=True) for each in held}
            if usable := [name for name in lease if not _raises(ClosedError, lease[name])]:
                return usable
            for call in self.model.calls:
                call.lease.release()
            for each in held[::2]:
                with suppress(DestroyError):
                    each.handle.close()
            own = self.ledger.handle("the child's own", lock=self.limit)
            atexit._run_exitfuncs()
            return own.destroyed and self.ledger.events[len(before) :]

        self.has_forked = True
        assert in_fork(in_child) == ["the child's own"], "wrong destructors or leases after fork"

    # Checks

    def retire(self):
        """A version's last call passes its place on before what the version owns is closed."""
        for call in self.model.line[:]:
            is_retired = call.reference.node.closed and not call.reference.closed
            if is_retired and call.thread.exception(LIMIT) is None:
                assert not self.model.is_full, "the Limit admitted too many"
                self.admit(call)
        self.model.retire(lambda each: each.node.closed)

    def admit(self, call):
        self.model.line.remove(call)
        call.lease, call.place, call.thread = call.thread.result(LIMIT), object(), None
        call.reference.calls.append(call)

    def move_the_line(self):
        """Calls get their places in order of arrival, and a close turns its own away."""
        for call in self.model.line[:]:
            self.catch_up()  # an errand may be ahead of it
            if call.reference.closed:
                self.model.line.remove(call)
                assert isinstance(call.thread.exception(LIMIT), ClosedError), "got in after close"
                call.thread, call.is_held = None, False
            elif not self.model.is_full:
                self.admit(call)
            else:
                assert not call.thread.done(), "the Limit admitted too many"

    @invariant()
    def agrees_with_the_model(self):
        model = self.model
        self.catch_up()
        self.retire()
        self.move_the_line()
        self.catch_up()
        assert not self.ledger.violations, self.ledger.violations
        model.settle(lambda each: each.node.state == DONE)
        linked = [each for each in model.references if each.node is not None]
        early = [each.name for each in linked if not each.done and each.node.state == DONE]
        assert not early, f"destroyed early: {early}"
        assert model.is_waiting or not model.ready(), f"not destroyed: {model.ready()[0].name}"
        expected = {each.name for each in model.references if each.done and each.has_destructor}
        assert set(self.destroyed()) == expected, f"wrong destructors: {self.destroyed()}"
        for each in model.held:
            handle, heir = each.handle, each.last_heir
            assert handle.closed == each.closed, f"{each.name} is {handle}"
            counts = handle.leases, handle.refs
            assert counts == (len(each.calls), model.refs(each)), f"{each.name} has {counts}"
            assert handle.destroyed == (heir.done and not heir.detached)
        for call in model.calls:
            assert (call.lease.cancelled, call.hook_runs) == (call.cancelled, call.cancelled)
        invariants.check(each.node for each in linked)

    def teardown(self):
        model = self.model
        if isinstance(sys.exception(), Exception):  # a step has failed, so the model may be wrong
            forget_nodes()  # Hypothesis plays the history again, and must not meet its remains
            return
        while model.views:
            self.drop_view(0)
        while model.pins or model.calls:
            self.return_from_callback(0) if model.pins else self.release(0, False)
            self.agrees_with_the_model()
        model.mark(model.references)
        self.reported += len(lifeguard.shutdown(timeout=LIMIT).errors)
        self.ledger.balance()
        assert not self.ledger.violations, self.ledger.violations
        failed = sum(e.fails and bool(self.ledger[e.name].frees) for e in model.references)
        logged = sum("destructor" in message and "failed" in message for message in LOG)
        assert self.reported + logged == failed, "an error was lost, or reported twice"


def _raises(kind, function):
    try:
        function()
    except kind:
        return True
    return False


def run(examples, number, *, shrink=False):
    """Returns the number of examples. `number` is the seed."""
    # Hypothesis looks for what refers to its generator, and cannot see into frozen objects.
    warnings.filterwarnings("ignore", "It looks like `register_random`")
    never_look_again()
    catch_up = Background().catch_up
    options = settings(
        max_examples=examples,
        stateful_step_count=50,
        deadline=None,
        database=None,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    try:
        run_machine(seed(number)(lambda: Machine(catch_up)), settings=options)
    except Exception as error:
        raise Failure("".join(traceback.format_exception(error, limit=-3))) from None
    return examples
