"""The methods by which everything is closed. No subclass overrides them."""

from math import inf
from typing import Self

from .._gate.terms import GRACEFUL, OWNED
from .arguments import seconds
from .awaitables import aclose
from .close import announce, run_close
from .node import Node, require_node
from .process import process


class Closeable:
    """A base that gives a class with a `handle` attribute the close methods of that handle."""

    __module__ = "lifeguard"
    __slots__ = ()

    def _roots(self) -> list[Node]:
        """What a close begins with."""
        return [require_node("a Closeable", self)]

    @property
    def closed(self) -> bool:
        """Whether close has begun on this reference."""
        return require_node("a Closeable", self).closed

    def close(
        self, *, cancel: bool = True, wait: bool = True, timeout: float | None = None
    ) -> None:
        """Refuse new calls on this and all it owns, cancel and drain the rest, then destroy.

        `cancel=False` lets calls finish. `wait=False` returns at once, as does a close by a thread
        that holds one of the leases. `timeout` raises BusyError. In each case the last lease out
        finishes the job. Raises DestroyError if destructors failed.
        """
        limit = inf if timeout is None else seconds(timeout)
        roots = self._roots()
        if process.observer is not None or not cancel:
            announce(roots, cancel)
        run_close(roots, OWNED if cancel else GRACEFUL, cancel, wait, limit)

    async def aclose(self, *, cancel: bool = True, timeout: float | None = None) -> None:
        """Like `close`, without blocking the event loop. A task never waits for its own lease."""
        await aclose(self._roots, cancel, seconds(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
