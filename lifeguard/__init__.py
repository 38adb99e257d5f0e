"""Native resources that are safe to close.

PYTEST_DONT_REWRITE: without this word, pytest warns if a plugin's package was imported before it.
"""

import typing as _typing

from . import _calls, _wrapping
from ._calls import *  # noqa: F403
from ._core.exit import exiting, set_exit_timeout
from ._core.guarded import guarded
from ._core.handle import Closeable, Handle, HasHandle, Scope
from ._core.lock import Lock
from ._core.shutdown import ShutdownReport, ashutdown, shutdown
from ._core.signals import close_on_signals
from ._errors import (
    BusyError,
    CallCancelledError,
    ClosedError,
    DeadlineError,
    DestroyError,
    ForkedError,
    LifeguardError,
)
from ._gate import ACCELERATED, Lease
from ._kinds.library import Library
from ._kinds.pool import ThreadPool
from ._kinds.slot import Slot
from ._kinds.status import StatusKind
from ._wrapping import *  # noqa: F403

__all__ = [
    "ACCELERATED",
    "BusyError",
    "CallCancelledError",
    "Closeable",
    "ClosedError",
    "DeadlineError",
    "DestroyError",
    "ForkedError",
    "Handle",
    "HasHandle",
    "Lease",
    "Library",
    "LifeguardError",
    "Lock",
    "Scope",
    "ShutdownReport",
    "Slot",
    "StatusKind",
    "ThreadPool",
    "ashutdown",
    "close_on_signals",
    "exiting",
    "guarded",
    "set_exit_timeout",
    "shutdown",
]
__all__ += _calls.__all__
__all__ += _wrapping.__all__

if _typing.TYPE_CHECKING:
    from . import audit as audit
else:

    def __getattr__(name):
        """Import `lifeguard.audit` on first use."""
        if name != "audit":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import importlib

        return importlib.import_module("lifeguard.audit")
