"""Native resources that are safe to close.

PYTEST_DONT_REWRITE: without this word, pytest warns if a plugin's package was imported before it.
"""

import typing as _typing

from ._binding.guarded import guarded
from ._binding.library import Library
from ._binding.pool import ThreadPool
from ._binding.proxy import proxy
from ._binding.status import StatusKind
from ._calls import Deadline, acall, call, deadline, submit
from ._core import sigterm as _sigterm  # noqa: F401  (it installs nothing yet)
from ._core.awaitables import ashutdown
from ._core.closeable import Closeable
from ._core.exit import exiting, set_exit_timeout
from ._core.handle import Handle, HasHandle, Scope
from ._core.lock import Limit, Lock
from ._core.shutdown import ShutdownReport, shutdown
from ._core.signals import close_on_signals
from ._errors import (
    BusyError,
    CallCancelledError,
    ClosedError,
    CrashedError,
    DeadlineError,
    DestroyError,
    ForkedError,
    LifeguardError,
)
from ._gate import ACCELERATED, Lease
from ._isolation.entry import isolate, usage
from ._serving.adopt import adopt
from ._serving.cache import Cache
from ._serving.slot import Slot

__all__ = [
    "ACCELERATED",
    "BusyError",
    "Cache",
    "CallCancelledError",
    "Closeable",
    "ClosedError",
    "CrashedError",
    "Deadline",
    "DeadlineError",
    "DestroyError",
    "ForkedError",
    "Handle",
    "HasHandle",
    "Lease",
    "Library",
    "LifeguardError",
    "Limit",
    "Lock",
    "Scope",
    "ShutdownReport",
    "Slot",
    "StatusKind",
    "ThreadPool",
    "acall",
    "adopt",
    "ashutdown",
    "call",
    "close_on_signals",
    "deadline",
    "exiting",
    "guarded",
    "isolate",
    "proxy",
    "set_exit_timeout",
    "shutdown",
    "submit",
    "usage",
]

if _typing.TYPE_CHECKING:
    from . import audit as audit
else:

    def __getattr__(name):
        """Import `lifeguard.audit` on first use."""
        if name != "audit":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import importlib

        return importlib.import_module("lifeguard.audit")
