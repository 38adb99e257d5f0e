"""The policy, written once for both twins of the gate.

The core takes no lock. Its code can be entered at any line by the collector, by a signal handler
or by a fork, and a lock held there would deadlock. Instead, state only moves forward (open, closed,
destroyed), each step is one operation on an attribute, a list or a dict, and every step can be
repeated. Start with `node.py`, then `close.py`.
"""
