"""Rules broken on purpose, to show that the checks can fail. Each is broken for good.

Those that change a transition act on the Python twin only.
"""

import functools
import inspect
import textwrap
from contextlib import suppress

import lifeguard
from lifeguard._calls.stopper import Stopper
from lifeguard._gate import gate
from lifeguard._gate.terms import GRACEFUL, OWNED, PIN
from lifeguard._gate.twin import graph, leases, objects, records

from .patching import find, replace
from .watching import compile_source

MUTANTS = {}


def mutant(function):
    MUTANTS[function.__name__] = function
    return function


def _nothing(*args, **kwargs):
    pass


def _edit(function, old, new):
    """Change some text in a function of the twin."""
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1, f"{function.__name__} no longer has {old!r}"
    original, defined = inspect.unwrap(function), {}
    code = compile_source(source.replace(old, new), original.__code__.co_filename)
    exec(code, original.__globals__, defined)
    replace(function, defined[function.__name__])
    return defined[function.__name__]


# The gate


@mutant
def no_drain():
    _edit(leases.hold, "node is not None and (", "False and (")


@mutant
def no_closed_check():
    replace(find("refused"), lambda handle, *_: _pin_or_refuse(handle._node))


def _pin_or_refuse(node):
    if (pin := gate.admit(node, PIN)) is None:
        raise node.refusal()
    return pin


@mutant
def closed_check_before_admit():
    admit = _edit(leases.admit, "if node._state > last:", "if False:")
    replace(admit, lambda lease, *rest: not lease.node.closed and admit(lease, *rest))


@mutant
def dependants_tested_before_claim():
    """Only the order of the two tests is wrong: a pin can turn into an edge between them."""
    claim = _edit(graph._claim, " or node._dependants", "")
    replace(claim, lambda node, lease: not node.has_dependants and claim(node, lease))


@mutant
def leases_tested_before_claim():
    claim = _edit(graph._claim, " or node._count", "")
    replace(claim, lambda node, lease: not node.busy and claim(node, lease))


@mutant
def owner_tested_before_link():
    link = graph._link

    def test_then_link(node, handle, ref, owner, needs, check):
        edges = filter(None, [owner, *needs]) if check is None else check
        closed = next((other for other in edges if other.closed), None)
        return closed or link(node, handle, ref, owner, needs, () if check == () else [])

    replace(link, test_then_link)


@mutant
def cycle_tested_before_relink():
    relink = _edit(graph._relink, "if _depends_on(new, node):", "if False:")

    def test_then_relink(node, old, new, *rest):
        is_cycle = new is not None and graph._depends_on(new, node)
        return graph.CYCLE if is_cycle else relink(node, old, new, *rest)

    replace(relink, test_then_relink)


@mutant
def parent_first():
    _edit(graph._add, "other._dependants[node] = None", "pass")


@mutant
def claim_is_not_sole():
    _edit(graph._claim, "node._state != CLOSED", "node._state not in (CLOSED, DESTROYING)")


@mutant
def no_wake_up():
    replace(leases.wake, _nothing)


@mutant
def lock_always_has_room():
    replace(leases.has_room, lambda lock: True)


@mutant
def replaced_need_goes_at_once():
    _edit(graph.replace, "lease.kept.append(old)", "pass")


@mutant
def callback_does_not_count():
    _edit(leases.hold, "or lease.role == CALLBACK", "and lease.role != CALLBACK")


@mutant
def freeing_after_fork():
    records.Node._inherit = _nothing


# Above the gate


@mutant
def shared_status():
    init = lifeguard.StatusKind.__init__
    lifeguard.StatusKind.__init__ = lambda self, create, *rest: init(
        self, functools.cache(create), *rest
    )


@mutant
def swap_closes_children_at_once():
    mark = gate.mark
    gate.mark = lambda roots, reach: mark(roots, OWNED if reach == GRACEFUL else reach)


@mutant
def on_cancel_left_armed():
    replace(find("disarm"), _nothing)


@mutant
def cancel_outlasts_its_call():
    Stopper.end = Stopper._on_time = _nothing
    on_cancel_left_armed()


@mutant
def stop_tested_before_cover():
    cover = lifeguard.Deadline._cover

    def test_then_cover(self, lease):
        self.check()
        with suppress(lifeguard.CallCancelledError):
            cover(self, lease)

    lifeguard.Deadline._cover = test_then_cover


@mutant
def plain_finally():
    def always(body, cleanup):
        try:
            return body()
        finally:
            cleanup()

    replace(find("always"), always)


@mutant
def no_hand_over():
    replace(find("hand_over"), _nothing)


@mutant
def collector_acts_during_its_pass():
    objects._Unreleased.__del__ = lambda self: leases.release(self._record)
    replace(find("as_collector"), lambda function, argument: function(argument))
