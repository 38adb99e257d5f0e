"""Close, shutdown and lease for asyncio, Trio and anyio.

An async close marks its nodes on the loop, and has a thread from the cache do the ordinary close,
since that runs hooks and destructors. The loop's default executor will not do: it may be full of
the very calls that the close has to cancel, and the interpreter joins its threads before the exit.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Any, Generic, TypeVar

from .._errors import BusyError, DestroyError
from .._gate import gate
from .._gate.holder import Holder
from .._gate.terms import CALL, GRACEFUL, OWNED, Wake
from .._platform.threads import threads
from .._platform.waiter import AsyncWaiter, checkpoint
from .arguments import check_function, seconds
from .cancel import cancel_closed
from .close import announce, run_close
from .deadlock import Blockers
from .holders import IsMine, is_in_the_way, this_task
from .lock import InLine
from .log import log
from .node import Node, owned, release_all
from .policy import admitted
from .shutdown import ShutdownReport, everything, shut_down
from .wait import UntilEach, Wait

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


async def aclose(find_roots: Callable[[], list[Node]], cancel: bool, timeout: float) -> None:
    is_mine, reach = _this_task(), OWNED if cancel else GRACEFUL
    roots = find_roots()
    announce(roots, cancel)
    nodes = list(owned(roots))
    gate.mark(roots, reach)

    # A task that has one of the leases does not wait, and its release finishes the job there.
    def can_wait() -> bool:
        return not any(is_in_the_way(is_mine, node) for node in nodes if node.busy or node.lock)

    def finish(timeout: float) -> None:
        if cancel and not waits:  # a hook may end the task's lease, as that of a stream does
            try:
                _cancel_calls(nodes)
            finally:
                run_close(roots, reach, False, can_wait(), timeout)
        else:
            run_close(roots, reach, cancel, waits, timeout)

    waits = can_wait()
    await _aside(finish, timeout, nodes if waits else [], cancel)


async def ashutdown(*, timeout: float | None = 5.0) -> ShutdownReport:
    """Like `shutdown`, without blocking the event loop."""
    limit, is_mine, roots = seconds(timeout), _this_task(), everything()
    gate.mark(roots, OWNED)
    own = set(owned(node for node in roots if is_in_the_way(is_mine, node)))
    nodes = [node for node in roots if node not in own]
    return await _aside(partial(shut_down, roots, is_mine=is_mine), limit, nodes, True)


def _this_task() -> IsMine:
    AsyncWaiter()  # it raises outside a loop, before anything has been closed
    return this_task()


async def _aside(
    finish: Callable[[float], T], timeout: float, nodes: list[Node], cancel: bool
) -> T:
    """Call `finish(timeout)` on another thread. It goes on even if the task is cancelled."""
    for node in nodes:
        node.off_loop = True  # for whichever release or drop is left to destroy it
    work = _Aside(partial(finish, timeout))
    if threads.start(work.run, work.report):
        return await work.result()

    # With no thread to be had, hooks and destructors have to run on the loop. The wait does not.
    try:
        if cancel:
            _cancel_calls(nodes)
        await UntilEach(nodes, _is_in_use, timeout).suspend()
    except BaseException:
        with suppress(BusyError):
            finish(0.0)
        raise
    return finish(0.0)


def _cancel_calls(nodes: list[Node]) -> None:
    cancel_closed([node for node in nodes if node.busy])


def _is_in_use(node: Node) -> bool:
    _, leases, places = gate.obstacle(node)
    return bool(leases or places)


class _Aside(Wait, Generic[T]):
    """A task's wait for work on another thread. The task may be cancelled just as that ends:

        task     stops listening, then looks for an outcome
        thread   stores the outcome, then looks whether the task is listening

    So at least one of them finds an outcome that nobody will hear, and only one can pop it.
    """

    may_fail = False

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__()
        self._work = work
        self._worker: list[Holder] = []
        self._outcome: list[tuple[Any, BaseException | None]] = []
        self._is_reported = False
        self._is_listening = True

    def run(self) -> None:
        self._worker.append(gate.current_holder())
        try:
            self._outcome.append((self._work(), None))
        except BaseException as error:
            self._outcome.append((None, error))
        self._worker.clear()
        if not self._is_listening:
            self._log_unheard()

    def report(self) -> None:
        self._is_reported = True
        self.wake()

    async def result(self) -> T:
        try:
            await self.suspend()
            result: T
            result, error = self._outcome.pop()
        finally:
            self._is_listening = False
            self._log_unheard()
        if error is not None:
            raise error
        return result

    def is_over(self) -> bool:
        return self._is_reported

    def blockers(self) -> Blockers:
        return Blockers([(1, self._worker[:])])

    def _log_unheard(self) -> None:
        try:
            result, error = self._outcome.pop()
        except IndexError:
            return
        report = error if isinstance(error, DestroyError) else result
        for failure in getattr(report, "errors", ()):
            log("a destructor failed after its caller had stopped waiting", failure)


async def take_lease(handle: Any, on_cancel: Wake | None, due: float = inf) -> Any:
    node, leases = handle._node, []
    await checkpoint()
    try:
        leases.append(gate.admit(node, CALL, node.lock, handle, on_cancel))
        if leases[0] is None:
            raise node.refusal()
        if leases[0]._in_line:
            await InLine(leases[0], due - monotonic()).suspend()
        return admitted(leases[0], on_cancel)
    except BaseException:
        release_all(leases)
        raise


class AsyncLease(Generic[T_co]):
    """What `alease` returns, for `async with`."""

    __slots__ = ("_lease", "_on_cancel", "_take", "_timeout")

    def __init__(
        self,
        take: Callable[[Wake | None, float], Awaitable[Any]],
        on_cancel: Wake | None,
        timeout: float | None,
    ) -> None:
        """`take(on_cancel, due)` gives the lease, and is a checkpoint."""
        if on_cancel is not None:
            check_function("on_cancel", on_cancel)
        self._take, self._on_cancel, self._timeout = take, on_cancel, seconds(timeout)
        self._lease: Any = None

    async def __aenter__(self) -> T_co:
        if self._lease is not None:
            raise RuntimeError("this alease() has been entered; call alease() again for each block")
        self._lease = False
        self._lease = await self._take(self._on_cancel, monotonic() + self._timeout)
        value: T_co = self._lease.__enter__()
        return value

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        lease, self._lease = self._lease, False
        lease.__exit__(kind, error, traceback)
