"""What the core knows about this process and about the current thread."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from .._gate.per_thread import PerThread

if TYPE_CHECKING:
    from .._gate import Hook
    from .node import Node


class Observer(Protocol):
    """An audit. Its methods may be called by the collector, so they must not block."""

    def made(self, node: Node) -> None:
        """A node is about to be linked. Set `node.slow` to hear of its leases."""

    def leased(self, node: Node) -> object:
        """A call on a slow node begins. The result is the lease's note."""

    def closed(self, nodes: list[Node]) -> None:
        """These nodes were just marked, perhaps not for the first time."""

    def dropped(self, node: Node) -> bool:
        """An open node's handle was collected. True if that is reported, in place of a warning."""


class Thread:
    """Stands for one thread. Compared by identity, since a new thread may get a dead one's id."""

    __slots__ = ("ident",)

    def __init__(self) -> None:
        self.ident = threading.get_ident()


class _Here(threading.local):
    thread = PerThread(Thread)
    collecting = False  # working for a dropped handle or lease
    drops: PerThread[list[Callable[[], object]]] = PerThread(list)  # such work, still to be done
    acting_for: Node | None = None  # running its cancel hook or status function
    cancelling = False  # ... and it is a cancel hook
    hooks: PerThread[dict[Node, dict[int, Hook]]] = PerThread(dict)  # on_cancel hooks still to run


class _Process:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.forks: list[None] = []  # one item for each fork in progress
        self.exiting: Thread | None = None  # the thread that runs the exit shutdown
        self.halted = False  # that shutdown is making its last pass, or is over
        self.observer: Observer | None = None


here = _Here()
process = _Process()

# What must never be deallocated. The extra reference outlasts the interpreter's finalization.
forever: list[object] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(forever))
