"""The request that the running code works for, which may be stopped as a whole."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol


class Request(Protocol):
    """What the core needs of a deadline. Destructors, hooks and plain leases never ask it."""

    def _raise_if_stopped(self) -> None:
        """Raise the error for a call that comes after the request was stopped."""

    def _cover(self, lease: Any) -> None:
        """Cancel this lease, which has an `on_cancel`, when the request is stopped.

        Hold it weakly. If the request is stopped already, raise as `_raise_if_stopped` does.
        """

    def _subscribe(self, wake: Callable[[], object]) -> None:
        """Call `wake` when the request is stopped, from any thread."""

    def _unsubscribe(self, wake: Callable[[], object]) -> None:
        """Forget `wake`, if it is still known."""


current_request: ContextVar[Request | None] = ContextVar("lifeguard.request", default=None)
