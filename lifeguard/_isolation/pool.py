"""The workers behind one handle: starting them, what follows a death, and shutting them down."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

from .._core.log import log
from .._core.options import Dispatcher
from .._core.wait import Wait
from .._errors import CallCancelledError, ClosedError, CrashedError, ForkedError
from .._platform.stdlib import ThreadLocal, in_forked_child
from .._platform.threads import threads
from .keeper import Keeper, Settings
from .line import Line
from .link import NOTHING
from .methods import Kind
from .report import Death
from .system.command import Command
from .values import Packed

_FAILED_STARTS = 3  # in a row, after which calls are no longer kept waiting for the next

_pools: WeakSet[Pool] = WeakSet()


class Pool:
    def __init__(self, factory: Packed, settings: Settings) -> None:
        self.factory, self.settings, self.command = factory, settings, Command()
        self.name = ""
        self.line = Line()
        self.methods: dict[str, Kind] = {}
        self.gave_awaitables: set[str] = set()  # methods that did not say that they would
        self.is_closing = self.is_forked = False
        self.close_handle: Callable[[str], object] = bool  # given the reason
        self._ready: set[Keeper] = set()
        self._start_error: BaseException | None = None
        self._running: dict[Keeper, None] = {}  # those with a process, or that may start one
        self._wakes: dict[Callable[[], object], None] = {}
        _pools.add(self)

    def changed(self) -> None:
        for wake in self._wakes.copy():
            wake()

    # Starting

    def start(self, is_cancelled: Callable[[], bool]) -> None:
        """Returns when every factory has."""
        _Start(self, is_cancelled).block()
        if not self.settings.restart:
            self.factory = NOTHING  # it may hold a whole model

    def _keep(self) -> None:
        """A keeper's thread. It makes all its descriptors itself, where Ctrl-C cannot leak one.

        `shut_down` sets `is_closing` and then reads the keepers, and this does the reverse.
        """
        _here.is_keeper = True
        keeper = None
        try:
            keeper = Keeper(self)
            self._running[keeper] = None
            self.line.keepers.append(keeper)
            if not self.is_closing:
                keeper.run()
        except BaseException as error:
            self._start_error = self._start_error or error
            if keeper in self._ready:  # a fault of ours, or of the system's
                self._give_up(f"its keeper failed with {error!r}")
                raise
        finally:
            _here.is_keeper = False
            if keeper is not None:
                keeper.close()
                del self._running[keeper]
            self.changed()

    # What keepers report

    def on_ready(self, keeper: Keeper, methods: Any) -> None:
        self.methods = methods
        self._ready.add(keeper)
        self.changed()

    def on_failed_start(self, keeper: Keeper, error: BaseException) -> bool:
        if keeper not in self._ready:
            self._start_error = self._start_error or error
            return False
        if keeper.failed_starts == _FAILED_STARTS:
            log(f"the worker of {self.name!r} keeps failing to restart", error)
        if all(each.failed_starts >= _FAILED_STARTS for each in self.line.keepers):
            self.line.turn_all_away(partial(_cannot_restart, self.name, error))
        return True

    def on_death(self, death: Death, has_caller: bool) -> bool:
        if self.settings.restart:
            return True
        how = death.how.rstrip(",")
        if "close" in self.methods and not has_caller:  # it may have had data to save
            log(f"{self.name!r} lost its worker before it could be closed: it {how}")
        if not self.is_closing:
            self._give_up(
                f"its worker {how}, and the object's state is gone. Pass restart=True to "
                "isolate() to have a new worker take over"
            )
        return False

    def _give_up(self, why: str) -> None:
        """Calls that other workers are running go on to their end."""
        refusal = partial(ClosedError, f"{self.name!r} is closed: {why}")
        self.line.refusal = refusal  # the destructor of a handle that it owns may make a call
        self.close_handle(why)
        self.line.close(refusal)

    # Closing

    def stop_calls(self) -> None:
        for call in self.line.calls():
            call.stop()

    def shut_down(self) -> None:
        """The handle's destructor."""
        self.is_closing = True
        self.line.close(partial(ClosedError, f"{self.name!r} is closed"))
        self.stop_calls()
        for keeper in self.line.keepers:
            keeper.nudge()
        if _here.is_keeper:  # there was no other thread to be had, and this one cannot wait
            return
        _End(self).block()
        errors = [keeper.close_error for keeper in self.line.keepers if keeper.close_error]
        for error in errors[1:]:
            log(f"another worker of {self.name!r} failed to close", error)
        if errors:
            raise errors[0]

    def usage(self) -> tuple[tuple[int, ...], int, int]:
        if self.is_forked:
            raise _forked(self.name)
        meters = [meter for keeper in self.line.keepers if (meter := keeper.meter()) is not None]
        for meter in meters:
            meter.find_children(is_urgent=True)
        restarts = sum(keeper.restarts for keeper in self.line.keepers)
        return tuple(each.pid for each in meters), sum(each.read() for each in meters), restarts


class _Change(Wait):
    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool = pool

    def begin(self) -> None:
        self._pool._wakes[self.wake] = None

    def end(self) -> None:
        self._pool._wakes.pop(self.wake, None)


class _Start(_Change):
    obeys_deadline = True

    def __init__(self, pool: Pool, is_cancelled: Callable[[], bool]) -> None:
        super().__init__(pool)
        self._is_cancelled = is_cancelled

    def begin(self) -> None:
        super().begin()
        for _ in range(self._pool.settings.workers):
            if not threads.start(self._pool._keep):
                raise RuntimeError("can't start new thread")

    def is_over(self) -> bool:
        pool = self._pool
        if pool._start_error is not None:
            raise pool._start_error
        if len(pool._ready) == pool.settings.workers:
            return True
        if self._is_cancelled():
            if self._request is not None:
                self._request.check()
            raise CallCancelledError(f"{self.subject()} was cancelled")
        return False

    def subject(self) -> str:
        return f"the start of {self._pool.name!r}"


class _End(_Change):
    """Each keeper bounds its own part."""

    def is_over(self) -> bool:
        return not self._pool._running


class _Here(ThreadLocal):  # type: ignore[misc, valid-type]
    is_keeper = False
    is_closer = False


_here = _Here()


class Elsewhere(Dispatcher):
    """The destructor waits for processes to end, so it gets a thread of its own. A close that waits
    still waits for it, but the collector, a keeper and the last caller out do not.
    """

    def is_here(self) -> bool:
        return _here.is_closer

    def post(self, work: Callable[[], object]) -> bool:
        def run() -> None:
            _here.is_closer = True
            try:
                work()
            finally:
                _here.is_closer = False

        return threads.start(run)


def _cannot_restart(name: str, cause: BaseException) -> BaseException:
    error = CrashedError(f"the worker of {name!r} has died, and a new one fails to start: {cause}")
    error.__cause__ = cause
    return error


def _forked(name: str) -> ForkedError:
    return ForkedError(f"{name!r} was inherited through fork; make a new one in this process")


def _disown_all() -> None:
    for pool in list(_pools):
        pool.is_forked, pool.line.refusal = True, partial(_forked, pool.name)
        for keeper in pool.line.keepers:
            keeper.disown()


in_forked_child(_disown_all)
