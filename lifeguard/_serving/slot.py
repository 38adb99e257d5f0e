"""The current version of a resource.

Versions form a chain. A swap and a close each try to set a version's successor, with one
`setdefault`, so exactly one of them replaces it and nobody waits. The one that loses follows the
chain and tries again. A version is noted as draining before it is replaced:

    swap    notes the old version, then sets its successor
    close   sets the newest version's successor to None, then reads the notes

So a close that comes after a swap also closes the version which that swap is still retiring.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from inspect import getattr_static, isfunction
from typing import Any, Generic, TypeVar

from .._calls.target import Source
from .._core.awaitables import AsyncLease, take_lease
from .._core.closeable import Closeable
from .._core.handle import Handle, HasHandle, require_handle
from .._core.node import refusal
from .._core.version import Draining, make_version, retire_version, value_type
from .._errors import ClosedError
from .._gate import Lease
from .._platform.interrupts import always, require_stack

V = TypeVar("V", bound=Handle[Any] | HasHandle[Any])


class _Version:
    __slots__ = ("given", "is_handle", "successor", "view")

    def __init__(self, given: Any) -> None:
        self.given, self.is_handle = given, isinstance(given, Handle)
        handle = require_handle("a slot's version", given)
        if handle.closed:
            raise handle._refusal()
        self.view = getattr_static(value_type(handle), "__leased__", None)
        if not (self.view is None or isfunction(self.view)):  # it does not take the value first
            self.view = _leased
        self.successor: dict[None, _Version | None] = {}  # None once the slot is closed

    @property
    def handle(self) -> Handle[Any]:
        """Asked each time, since a session gets a new one in a forked child."""
        handle: Handle[Any] = self.given if self.is_handle else self.given.handle
        return handle


class Slot(Closeable, Source, Generic[V]):
    """Holds one handle at a time, and closes each version that it is done with."""

    __module__ = "lifeguard"

    def __init__(self, handle: V) -> None:
        self._recent = _Version(handle)  # the current version, or one that leads to it
        self._draining = Draining()
        make_version(self._recent.handle)

    def lease(
        self, *, on_cancel: Callable[[], object] | None = None, handoff: bool = False
    ) -> Lease[Any]:
        """Lease the current version. A swap never makes this fail."""
        while True:
            version = self._recent
            if version.successor:
                version = self._open_version()
            try:
                handle = version.given if version.is_handle else version.given.handle
                # In no variable, where an interrupt's traceback would keep it.
                return handle.lease(on_cancel=on_cancel, handoff=handoff)._lead(version.view)  # type: ignore[no-any-return]
            except ClosedError:
                if self._latest() is version:
                    raise

    def alease(
        self, *, on_cancel: Callable[[], object] | None = None, timeout: float | None = None
    ) -> AsyncLease[Any]:
        """The same for `async with`, waiting for the version's lock without blocking the loop."""
        return AsyncLease(self._take_lease, on_cancel, timeout)

    async def _take_lease(self, on_cancel: Callable[[], object] | None, due: float) -> Any:
        while True:
            version = self._open_version()
            try:
                return (await take_lease(version.handle, on_cancel, due))._lead(version.view)
            except ClosedError:
                if self._latest() is version:
                    raise

    def _current(self) -> Handle[Any]:
        return self._latest().handle

    def current(self) -> V:
        """A share of the current version. It outlives swaps, and is the caller's to close."""
        while True:
            version = self._open_version()
            given: Any = version.given if hasattr(version.given, "share") else version.handle
            try:
                share: V = given.share()
                return share
            except ClosedError:
                if self._latest() is version:
                    raise

    def swap(self, new: V) -> V:
        """Make `new` current, and return the old version, closed. Its calls run to their end.

        If this raises, nothing has changed and `new` is still the caller's.
        """
        require_stack()  # to close the old version with
        successor = _Version(new)
        while True:
            version = self._open_version()
            if self._draining.reaches(version.handle, successor.handle):
                name = successor.handle.name
                raise ValueError(f"{name!r} is a version of this slot, or is owned by one")
            # After the checks, which must change nothing, and before a request can lease it.
            make_version(successor.handle)
            self._draining.add(version.handle)
            replace = partial(version.successor.setdefault, None, successor)
            if always(replace, partial(self._retire, version, successor)) is successor:
                break
        given: V = version.given
        return given

    @property
    def closed(self) -> bool:
        return self._latest().successor.get(None, False) is None

    def _roots(self) -> list[Any]:
        while True:
            version = self._latest()
            if version.successor.setdefault(None, None) is None:
                return self._draining.together_with(version.handle)

    def _retire(self, version: _Version, successor: _Version) -> None:
        if version.successor.get(None) is successor:
            self._recent = successor
            retire_version(version.handle)

    def _latest(self) -> _Version:
        version = self._recent
        while (successor := version.successor.get(None)) is not None:
            version = successor
        return version

    def _open_version(self) -> _Version:
        version = self._latest()
        if version.successor.get(None, False) is None:
            raise refusal(f"the slot of {version.handle.name!r} is closed")
        return version


def _leased(value: Any, lease: Lease[Any]) -> Any:
    return value.__leased__(lease)
