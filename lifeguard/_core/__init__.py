"""The policy, written once for both twins of the gate: validation, cancelling, errors, collection
and exit. It takes no lock, and changes lifetime state only through the gate's transitions.

Read docs/internals.md, then `close.py` and `sweep.py`. `policy.py` is what the gate calls.
"""
