"""What the core knows about this process."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from .._gate import gate
from .._gate.holder import Holder
from .._platform.stdlib import keep_forever

if TYPE_CHECKING:
    from .node import Node


class Observer(Protocol):
    """An audit. Its methods may be called by the collector, so they must not block."""

    def made(self, node: Node) -> None: ...

    def leased(self, node: Node) -> object:
        """A call begins. The result is the lease's note."""

    def closing(self, nodes: list[Node]) -> None:
        """These open nodes are about to be marked."""


class _Process:
    def __init__(self) -> None:
        self.observer: Observer | None = None
        self.start()

    def start(self) -> None:
        self.pid = os.getpid()
        self.exiting: Holder | None = None  # who runs the exit shutdown
        self.halted = False  # that shutdown is making its last pass, or is over

    def observe(self, observer: Observer | None) -> None:
        self.observer = observer
        gate.audit(observer is not None)


def in_forked_child(reset: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


process = _Process()
in_forked_child(process.start)

# What must never be deallocated.
forever: list[object] = []
keep_forever(forever)
