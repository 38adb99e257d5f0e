"""What the core knows about this process."""

import os
from collections.abc import Callable
from typing import Any, Protocol

from .._gate import gate
from .._gate.holder import Holder
from .._platform.stdlib import in_forked_child, keep_forever


class Observer(Protocol):
    """An audit. Its methods may be called by the collector, so they must not block."""

    def made(self, node: Any) -> None: ...

    def leased(self, node: Any) -> object:
        """A call begins. The result is the lease's note."""

    def closing(self, nodes: list[Any]) -> None:
        """These open nodes are about to be marked."""


class _Process:
    def __init__(self) -> None:
        self.observer: Observer | None = None
        self.before_destructors: Callable[[], object] | None = None  # called as one is given
        self.start()

    def start(self) -> None:
        self.pid = os.getpid()
        # The stages of the exit, in order.
        self.exit_due: float | None = None  # when its time is up
        self.exiting: Holder | None = None  # who runs its shutdown, once that has begun
        self.made_at_exit: list[Any] = []  # the nodes that its destructors have made
        self.halted = False  # that shutdown is making its last pass, or is over

    def observe(self, observer: Observer | None) -> None:
        self.observer = observer
        gate.audit(observer is not None)


process = _Process()
in_forked_child(process.start)

# What must never be deallocated.
forever: list[object] = []
keep_forever(forever)
