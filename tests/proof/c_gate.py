"""Making a step of each call into the C gate, and of each read of its fields.

The compiled gate is the one that ships. Only its entry points are wrapped, in the dictionaries of
its module and its types. A call runs undisturbed until it returns, or until the Python that it
calls back takes a step: a destructor, a waiter or the policy. So other threads can run in the
middle of those, just as they can under a GIL.

The explorer cannot see what a call touches. So the gate counts as one place in memory, and as the
same place as the heap, since it frees objects.
"""

import ctypes
import gc
from functools import partial

import lifeguard
from lifeguard._gate import gate

from . import scheduler

# Of the gate's module and each of its types: what only reads, and what may write.
_ENTRIES = {
    gate: (
        "acting nodes obstacle",
        "abandon admit bypass_lock cancel destroy detach link mark notify relink replace sweep "
        "unwatch watch",
    ),
    gate.Node: (
        "busy closed dependants destroy dispatched forked handle has_dependants kept leases needs "
        "off_loop options owner promised retires skip state value",
        "",
    ),
    gate.Lease: (
        "_held _holder _in_line _is_leader cancelled value",
        "__enter__ __exit__ _lead _set_note branch cancel release",
    ),
    gate.BaseHandle: ("", "lease"),
    gate.BaseLock: ("_holders _places_if_full _waiting", "__enter__ __exit__"),
}
# These touch nothing that changes once another thread can see it.
_CONSTANT = {
    gate: "audit catching caught_here claim_interpreter current_holder set_policy",
    gate.Node: "keeps_alive label lock reuse serial trace tracked",
    gate.Lease: "_lock _node _role",
    gate.BaseHandle: "_node",
    gate.BaseLock: "_places _reentrant _serial",
}


def _stepping(entry, writes):
    if hasattr(entry, "__set__"):
        return property(_stepping(entry.__get__, False), _stepping(entry.__set__, True))
    return lambda *args, **kwargs: scheduler.in_gate(writes, entry, *args, **kwargs)


def _require_all_known(owner, known):
    """A new entry point must not escape the explorer."""
    names = {name for name, each in vars(owner).items() if not isinstance(each, type)}
    unknown = {name for name in names - set(known) if not name.startswith("__")}
    assert not unknown, f"say in {__file__} whether these read or write: {unknown}"


class _Callback:
    def __init__(self, make, *args):
        self._target = make(*args)

    def __call__(self, *args):
        return scheduler.in_gate(True, self._target, *args)

    def retire(self):
        scheduler.in_gate(True, self._target.retire)


def watch(contain):
    """`contain` makes a list whose methods are steps. The gate takes and gives plain ones."""
    for owner, (reads, writes) in _ENTRIES.items():
        _require_all_known(owner, f"{reads} {writes} {_CONSTANT[owner]}".split())
        [table] = [vars(gate)] if owner is gate else gc.get_referents(vars(owner))
        for names in (reads, writes):
            for name in names.split():
                table[name] = _stepping(table[name], names is writes)
        if owner is not gate:
            ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))

    mark, guarded = gate.mark, lifeguard.guarded
    gate.mark = lambda roots, reach: contain(mark(tuple(roots), reach))
    gate.Callback = partial(_Callback, gate.Callback)
    lifeguard.guarded = lambda function: _stepping(guarded(function), True)
