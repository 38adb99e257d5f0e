"""The state machine. docs/internals.md describes it, `twin/` specifies it, and `c/` repeats it."""

import os
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any


def _load_extension() -> Any:
    """The C gate, or None. One that is there and will not load is an ImportError."""
    if os.environ.get("LIFEGUARD_PURE", "0") not in ("", "0"):
        return None
    if find_spec(f"{__name__}._c") is None:
        why = "its C extension was not built, most likely for want of a compiler"
    elif (extension := import_module(f"{__name__}._c")).claim_interpreter():
        return extension
    else:
        why = "another interpreter in this process has its C extension"
    warnings.warn(
        f"lifeguard is using its Python twin, as {why}. Leases are some 50 times slower, and "
        "SIGTERM runs no destructor. Set LIFEGUARD_PURE=1 to accept that.",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


_extension = _load_extension()
ACCELERATED: bool = _extension is not None

if TYPE_CHECKING or not ACCELERATED:
    from . import twin as gate
    from .twin import Lease
else:
    gate, Lease = _extension, _extension.Lease

__all__ = ["ACCELERATED", "Lease", "gate"]
