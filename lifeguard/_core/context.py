"""Context variables, in code that may have interrupted a write to one.

On CPython 3.11, `ContextVar.set` allocates while it has only a borrowed reference to the context's
table, and any allocation can start a collector pass:

    the program    a.set(x) begins to copy the table
    a finalizer    b.set(y) replaces the table, which frees the old one
    the program    goes on copying the freed table, and crashes

So destructors, hooks and the collector's other work run in a copy of the context, and never write
to the one that they interrupted.

That leaves a user's own finalizer, if it enters a `deadline` or calls `adopt`. Those have to write
to the current context. `set_variable` first takes a copy, which shares the old table, and keeps it
until this thread next writes outside a pass. By then the interrupted write is over.
"""

import sys
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from typing import Any, Protocol, TypeVar

from .._platform.stdlib import get_ident
from .collector import in_pass

T = TypeVar("T")


class Request(Protocol):
    """What the core needs of a deadline. Destructors, hooks and plain leases never ask it."""

    def _in_force(self) -> "Request | None":
        """The request that the running code works for, given that its context has this one."""

    def check(self) -> None:
        """Raise the error for a call that comes after the request was stopped."""

    def _cover(self, lease: Any) -> None:
        """Cancel this lease, which has an `on_cancel`, when the request is stopped.

        Hold it weakly. If the request is stopped already, raise as `check` does.
        """

    def _subscribe(self, wake: Callable[[], object]) -> None:
        """Call `wake` when the request is stopped, from any thread."""

    def _unsubscribe(self, wake: Callable[[], object]) -> None:
        """Forget `wake`, if it is still known."""


# The request that the running code works for, which may be stopped as a whole.
current_request: ContextVar[Request | None] = ContextVar("lifeguard.request", default=None)


def request_in_force() -> Request | None:
    request = current_request.get()
    return None if request is None else request._in_force()


def run_apart(function: Callable[[], T]) -> T:
    """Call clean-up code in a copy of the context, where no deadline can stop or refuse it."""
    context = copy_context()
    context.run(current_request.set, None)
    return context.run(function)


_kept: dict[int, list[Context]] = {}  # by thread


def _set_keeping_the_table(variable: ContextVar[T], value: T) -> object:
    if in_pass():
        _kept.setdefault(get_ident(), []).append(copy_context())
    elif _kept:
        _kept.pop(get_ident(), None)
    return variable.set(value)


# Later versions collect only between instructions.
set_variable = _set_keeping_the_table if sys.version_info < (3, 12) else ContextVar.set
