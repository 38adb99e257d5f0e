"""Close, shutdown and lease for asyncio, Trio and anyio.

A close runs on a thread of its own. The loop's default executor will not do: it may be full of the
very calls that the close has to cancel, and the interpreter joins its threads before the exit
shutdown can run.
"""

from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from math import inf
from time import monotonic
from typing import Any, Generic, TypeVar

from .._errors import DestroyError
from .._gate import gate
from .._gate.terms import CALL, Wake
from .._platform.threads import spawn
from .._platform.waiter import AsyncWaiter
from .cancel import Canceller
from .close import close
from .lock import await_in_line
from .log import log
from .node import Node, owned
from .options import check_function, seconds
from .policy import admitted
from .shutdown import ShutdownReport, everything, shut_down
from .sweep import mark
from .waiting import IsMine, is_leased_by, is_locked_by, this_task

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_POLL = 0.005  # seconds, when no thread can be started


async def aclose(roots: list[Node], cancel: bool, timeout: float, retire: bool) -> None:
    """Mark here, then do everything that runs a user's code on another thread."""
    is_mine, waiter = this_task(), AsyncWaiter()
    nodes = mark(roots, with_owned=not retire)
    nodes = list(owned(roots)) if retire else nodes
    wait = not any(_is_held_by(is_mine, node) for node in nodes)

    def finish(timeout: float) -> None:
        close(roots, cancel, wait, timeout, retire, off_loop=wait)

    await _run_aside(waiter, finish, timeout, nodes if wait else [], cancel)


def ashutdown(*, timeout: float | None = 5.0) -> Coroutine[Any, Any, ShutdownReport]:
    """Like `shutdown`, without blocking the event loop."""
    return _ashutdown(seconds(timeout))


async def _ashutdown(timeout: float) -> ShutdownReport:
    is_mine, waiter, roots = this_task(), AsyncWaiter(), everything()
    nodes = [node for node in mark(roots) if not _is_held_by(is_mine, node)]
    return await _run_aside(
        waiter, partial(shut_down, roots, is_mine=is_mine, off_loop=True), timeout, nodes, True
    )


def _is_held_by(is_mine: IsMine, node: Node) -> bool:
    return (node.busy and is_leased_by(is_mine, [node])) or is_locked_by(is_mine, node.lock)


async def _run_aside(
    waiter: AsyncWaiter,
    finish: Callable[[float], T],
    timeout: float,
    nodes: list[Node],
    cancel: bool,
) -> T:
    """Call `finish(timeout)` on a new thread. It runs to its end even if the task is cancelled."""
    outcome: list[tuple[Any, BaseException | None]] = []
    listening = True

    def log_unheard() -> None:
        # The task stops listening and then calls this; the thread stores the outcome and then
        # looks. So at least one of them gets here with an outcome, and only one can pop it.
        try:
            result, error = outcome.pop()
        except IndexError:
            return
        for failure in getattr(error if isinstance(error, DestroyError) else result, "errors", ()):
            log("a destructor failed after its caller had stopped waiting", failure)

    def work() -> None:
        try:
            outcome.append((finish(timeout), None))
        except BaseException as error:
            outcome.append((None, error))
        waiter.wake() if listening else log_unheard()

    if not spawn(work):
        return await _run_here(waiter, finish, timeout, nodes, cancel)
    try:
        while not outcome:
            await waiter.sleep()
    except BaseException:
        listening = False
        log_unheard()
        raise
    result: T
    result, error = outcome.pop()
    if error is not None:
        raise error
    return result


async def _run_here(
    waiter: AsyncWaiter,
    finish: Callable[[float], T],
    timeout: float,
    nodes: list[Node],
    cancel: bool,
) -> T:
    """With no thread to be had, the destructors have to run on the loop, but the wait does not."""
    deadline = monotonic() + timeout
    canceller = Canceller([node for node in nodes if cancel and node.busy])
    try:
        while monotonic() < deadline and any(
            node.busy or (node.lock is not None and node.lock._holders()) for node in nodes
        ):
            await waiter.sleep(min(_POLL, canceller.repeat()))
    except BaseException:
        close(nodes, False, False, inf)
        raise
    return finish(0.0)


async def take_lease(handle: Any, on_cancel: Wake | None, deadline: float) -> Any:
    node = handle._node
    lease = gate.admit(node, CALL, node.lock, handle, on_cancel, False, True)
    if lease is None:
        raise node.refusal()
    try:
        if lease._in_line:
            await await_in_line(lease, deadline)
        return admitted(lease, on_cancel)
    except BaseException:
        lease.release()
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
        if on_cancel is not None:
            check_function("on_cancel", on_cancel)
        self._take, self._on_cancel, self._timeout = take, on_cancel, seconds(timeout)
        self._lease: Any = None

    async def __aenter__(self) -> T_co:
        if self._lease is not None:
            raise RuntimeError("this alease() has been entered; call alease() again for each block")
        self._lease = False
        self._lease = await self._take(self._on_cancel, monotonic() + self._timeout)
        try:
            value: T_co = self._lease.value
            return value
        except BaseException:
            self._lease.release()
            raise

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        self._lease.__exit__(kind, error, traceback)
