"""The state machine. docs/internals.md describes it, `twin/` specifies it, and `c/` repeats it."""

import os
from typing import TYPE_CHECKING

ACCELERATED: bool = False

if not TYPE_CHECKING and os.environ.get("LIFEGUARD_PURE", "0") in ("", "0"):
    try:
        from . import _c as gate
        from ._c import Lease

        gate.claim_interpreter()
    except ImportError:
        pass
    else:
        ACCELERATED = True

if TYPE_CHECKING or not ACCELERATED:
    from . import twin as gate
    from .twin import Lease

__all__ = ["ACCELERATED", "Lease", "gate"]
