"""The gate in Python: the specification of `c/`, written for the reader and not for speed.

Read `records.py`, then the transitions in `graph.py` and `leases.py`. `transition.py` is what keeps
each one whole, and `objects.py` has the objects that users hold.
"""

from .callback import Callback, catching, caught_here
from .graph import abandon, destroy, detach, link, mark, nodes, obstacle, relink, replace, sweep
from .leases import acting, cancel, notify, unwatch, watch
from .objects import BaseHandle, BaseLock, Guard, Lease, admit, audit, bypass_lock
from .records import Node, current_holder
from .transition import postpone, set_policy

__all__ = [
    "BaseHandle",
    "BaseLock",
    "Callback",
    "Guard",
    "Lease",
    "Node",
    "abandon",
    "acting",
    "admit",
    "audit",
    "bypass_lock",
    "cancel",
    "catching",
    "caught_here",
    "current_holder",
    "destroy",
    "detach",
    "link",
    "mark",
    "nodes",
    "notify",
    "obstacle",
    "postpone",
    "relink",
    "replace",
    "set_policy",
    "sweep",
    "unwatch",
    "watch",
]
