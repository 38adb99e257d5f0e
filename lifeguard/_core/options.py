"""What a handle is given besides its value and its destructor."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._gate.holder import Holder
from .._platform.loops import on_event_loop
from .._platform.threads import threads


class Dispatcher(ABC):
    """Takes a destructor to a thread on which it may run. No method blocks."""

    @abstractmethod
    def is_here(self) -> bool: ...

    def post(self, work: Callable[[], object]) -> bool:
        """False if there is no such thread to be had."""
        return threads.start(work)

    def occupants(self) -> list[Holder]:
        """If a user's task is on each of its threads, who runs them. One must end to make room."""
        return []

    def has_queue(self) -> bool:
        """Whether other work is waiting for the thread that posted work is on."""
        return False

    def waits_for_this_thread(self) -> bool:
        """Whether posted work cannot end while this thread waits for it."""
        return False


class _OffLoop(Dispatcher):
    def is_here(self) -> bool:
        return not on_event_loop()


OFF_LOOP = _OffLoop()


class DropAware:
    """A destructor that does less if its handle was dropped, and not closed."""

    __slots__ = ()

    def __call__(self, value: Any) -> None:
        raise NotImplementedError

    def dropped(self) -> None:
        raise NotImplementedError


class StatusFunctions:
    """What the core needs of a StatusKind."""

    _create: Callable[[], Any]
    _destroy: Callable[[Any], object]
    _check: Callable[[Any], object]
    _functions: list[object]  # the three as they were given


@dataclass(frozen=True, slots=True)
class Options:
    cancel: Callable[[Any], object] | None = None
    free_status: Callable[[Any], object] | None = None  # runs instead of a skipped destructor
    dispatcher: Dispatcher | None = None
    leak: bool = False  # at_exit
    warn: bool = True
    is_whole: bool = False  # dropping it closes what it owns, which nobody else could
    # For a cache's entry: the holder of each lease that it gave, and the time when that began.
    lease_times: Callable[[], list[tuple[Any, float]]] | None = None
    on_use: Callable[[], object] | None = None  # called by each holder of a tracked node


PLAIN = Options()
QUIET = Options(warn=False)
