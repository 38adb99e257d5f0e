"""Status objects: the out-parameter through which a C API reports errors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Generic, TypeVar

from .._core.arguments import check_function
from .._core.guards import libraries_of
from .._core.handle import Handle, HandleLike, require_handle
from .._core.link import as_cleanup
from .._core.options import StatusFunctions
from .._core.pointers import own_value, taking_whole

S = TypeVar("S")


class StatusKind(StatusFunctions, Generic[S]):
    """How to make, free and check one library's status objects, so that none is ever shared.

    `create()` returns a status, `destroy(status)` frees it, and `check(status)` raises on failure.
    """

    __module__ = "lifeguard"

    def __init__(
        self, create: Callable[[], S], destroy: Callable[[S], object], check: Callable[[S], object]
    ) -> None:
        for parameter, function in [("create", create), ("destroy", destroy), ("check", check)]:
            check_function(parameter, function, "callable")
        self._create = lambda: own_value(create())
        self._destroy = taking_whole(destroy)
        self._check = taking_whole(check)
        self._functions = [create, destroy, check]
        self._libraries = libraries_of(self._functions)

    def new(self, *, owner: HandleLike | None = None) -> Handle[S]:
        """Make a status that is a handle."""
        parent = None if owner is None else require_handle("owner", owner)
        with self._leased():
            return Handle(self._create(), self._destroy, owner=parent, needs=self._libraries)

    @contextmanager
    def checked(self) -> Iterator[S]:
        """Give a fresh status for one call. It is checked unless the block raises, then freed."""
        with self._leased():
            status = self._create()
            try:
                yield status
                self._call(self._check, status)
            finally:
                self._call(self._destroy, status)

    def _call(self, function: Callable[[S], object], status: S) -> None:
        """Call a status function, even if its library's close began during the block."""
        as_cleanup(self._libraries, partial(function, status))

    @contextmanager
    def _leased(self) -> Iterator[None]:
        with ExitStack() as leases:
            for library in self._libraries:
                leases.enter_context(library.lease())
            yield
