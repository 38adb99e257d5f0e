"""Rules broken on purpose, to show that the checks can fail. Each is broken for good."""

import functools
import sys

import lifeguard
from lifeguard._core import atomic, close, collector, fork, hooks, lock, node, parking

MUTANTS = {}


def mutant(function):
    MUTANTS[function.__name__] = function
    return function


def _replace(old, new):
    """Rebind an object wherever lifeguard has imported it."""
    for name, module in list(sys.modules.items()):
        if name.startswith("lifeguard."):
            vars(module).update({key: new for key, value in vars(module).items() if value is old})


def _nothing(*args, **kwargs):
    pass


@mutant
def no_drain():
    node.Node.busy = 0


@mutant
def no_closed_check():
    def lease(self, *, on_cancel=None, handoff=False):
        return self._node.admit(self, on_cancel, handoff)

    lifeguard.Handle.lease = lease


@mutant
def closed_check_apart_from_admission():
    def lease(self, *, on_cancel=None, handoff=False):
        if self.closed:
            raise self._node.refusal()
        return self._node.admit(self, on_cancel, handoff)

    lifeguard.Handle.lease = lease


@mutant
def parent_first():
    mark = close.mark

    def mark_and_forget_edges(roots):
        nodes = mark(roots)
        for each in nodes:
            for holder in list(each.holds):
                del each.holds[holder]
        return nodes[::-1]

    _replace(mark, mark_and_forget_edges)


@mutant
def shared_status():
    init = lifeguard.StatusKind.__init__
    lifeguard.StatusKind.__init__ = lambda self, create, *rest: init(
        self, functools.cache(create), *rest
    )


@mutant
def freeing_after_fork():
    fork.all_nodes = list


@mutant
def no_claim():
    class Forgetful(dict):
        def setdefault(self, key, default):
            return default

    _replace(node.claims, Forgetful())


@mutant
def pin_ignores_claim():
    node.Node.is_taken = lambda self: self.stage != node.LIVE


@mutant
def no_wake_up():
    _replace(parking.poke, _nothing)


@mutant
def on_cancel_left_armed():
    _replace(hooks.disarm, _nothing)


@mutant
def lock_never_backs_off():
    def take(self):
        self.granted = True
        return True

    lock.Ticket._take = take


@mutant
def plain_finally():
    def always(body, cleanup):
        try:
            return body()
        finally:
            cleanup()

    _replace(atomic.always, always)


@mutant
def no_hand_over():
    _replace(close.hand_over, _nothing)


@mutant
def collector_acts_during_its_pass():
    _replace(collector.as_collector, lambda function, *args: function(*args))
