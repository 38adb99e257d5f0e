"""The gate: a closed bit and the leases that got in before it was set.

There are two twins with one interface, which `_python.py` documents. The C twin is faster, and
Ctrl-C cannot split its steps. Neither holds any policy: whenever something unusual happens they
call a method that the core's `Node` defines.
"""

import os
from typing import TYPE_CHECKING

from ._python import Holder, Hook, current_task

__all__ = ["ACCELERATED", "Entrance", "Gate", "Guard", "Holder", "Hook", "Lease", "current_task"]

ACCELERATED: bool = False

if not TYPE_CHECKING and os.environ.get("LIFEGUARD_PURE", "0") in ("", "0"):
    try:
        from ._c import Entrance, Gate, Guard, Lease
    except ImportError:
        pass
    else:
        ACCELERATED = True

if TYPE_CHECKING or not ACCELERATED:
    from ._python import Entrance, Gate, Guard, Lease
