"""Handles, and the policy over the gate. It is written once for both twins.

It takes no lock, and changes lifetime state only through the gate's transitions. Only the gate and
the core touch a node. Read docs/internals.md, then `close.py`, `sweep.py` and `wait.py`.

    handle, closeable     what users hold; `node` is the record behind it, and `link` adds one
    policy                what the gate calls
    close, shutdown       closing some handles, or all; `awaitables` has the async forms
    sweep, dispatch       draining and destroying, here or on another thread; `failures`
    cancel, repeater      cancelling calls and running their hooks
    wait, deadlock        the one way to wait; `holders` says who is in the way
    lock                  Lock and Limit
    collector, context    work that a drop starts, and what it must not disturb; `log`
    exit, signals         the end of the process; `process` has its state
    edges, view, callback what C points at; `guards`, `pointers` and the `cffi_` modules help
    heirs                 what outlives a handle, for a view or for as long as C counts references

The layers above use handles, and these in place of nodes: `leases`, `version`, `orphans`,
`library`, `mortal` and `records`.
"""
