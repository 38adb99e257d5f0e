"""Finding the handles, leases and threads that a piece of code leaves behind."""

from ._entry import Entry
from ._no_leaks import LeakError, no_leaks
from ._snapshot import Snapshot, snapshot
from ._stack import Line

__all__ = ["Entry", "LeakError", "Line", "Snapshot", "no_leaks", "snapshot"]
