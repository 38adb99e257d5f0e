"""The current version of a resource.

Versions form a chain. A swap and a close each try to set a version's successor, with one
`setdefault`, so exactly one of them replaces it and nobody waits.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from inspect import getattr_static, isfunction
from math import inf
from typing import Any, Generic, TypeVar

from .._core.awaitables import AsyncLease, take_lease
from .._core.close import close
from .._core.handle import Closeable, Handle, HasHandle
from .._core.node import Node, is_cut_off, owned, require_node, silent_end
from .._errors import ClosedError
from .._gate import Lease
from .._gate.terms import DONE
from .._platform.interrupts import always

T = TypeVar("T")
V = TypeVar("V", bound=Handle[Any] | HasHandle[Any])


class _Version:
    __slots__ = ("given", "is_handle", "successor", "view")

    def __init__(self, given: Any) -> None:
        self.given, self.is_handle = given, isinstance(given, Handle)
        node = require_node("a slot's version", given)
        self.view = getattr_static(type(node.value), "__leased__", None)
        if not (self.view is None or isfunction(self.view)):  # it does not take the value first
            self.view = _leased
        self.successor: dict[None, _Version | None] = {}  # None once the slot is closed
        if node.closed:
            raise node.refusal()
        # Any request may be the last lease out, and so be left to run these destructors. What is
        # made later takes the flag from its owner.
        for each in owned([node, node.resource]):
            each.off_loop = True

    @property
    def handle(self) -> Handle[Any]:
        """Asked each time, since a session gets a new one in a forked child."""
        handle: Handle[Any] = self.given if self.is_handle else self.given.handle
        return handle


class Slot(Closeable, Generic[V]):
    """Holds one handle at a time, and closes each version that it is done with."""

    __module__ = "lifeguard"
    _retires = True

    def __init__(self, handle: V) -> None:
        self._recent = _Version(handle)  # the current version, or one that leads to it
        self._draining: dict[Node, None] = {}

    def lease(
        self, *, on_cancel: Callable[[], object] | None = None, handoff: bool = False
    ) -> Lease[Any]:
        """Lease the current version. A swap never makes this fail."""
        while True:
            version, lease = self._recent, None
            if version.successor:
                version = self._open_version()
            try:
                handle = version.given if version.is_handle else version.given.handle
                lease = handle.lease(on_cancel=on_cancel, handoff=handoff)
                lease._for_slot(version.view)
                return lease  # type: ignore[no-any-return]
            except BaseException as error:
                if lease is not None:
                    lease.release()
                if not self._was_swapped(version, error):
                    raise

    def alease(
        self, *, on_cancel: Callable[[], object] | None = None, timeout: float | None = None
    ) -> AsyncLease[Any]:
        """The same for `async with`, waiting for the version's lock without blocking the loop."""
        return AsyncLease(self._take_lease, on_cancel, timeout)

    async def _take_lease(self, on_cancel: Callable[[], object] | None, deadline: float) -> Any:
        while True:
            version = self._open_version()
            try:
                lease = await take_lease(version.handle, on_cancel, deadline)
                lease._for_slot(version.view)
                return lease
            except ClosedError as error:
                if not self._was_swapped(version, error):
                    raise

    def _hold(self) -> Lease[Any]:
        """A lease that does not take the lock."""
        return self._with_current(lambda version: version.handle._hold())

    def current(self) -> V:
        """A share of the current version. It outlives swaps, and is the caller's to close."""
        share: V = self._with_current(_share)
        return share

    def swap(self, new: V) -> V:
        """Make `new` current, and return the old version, closed. Its calls run to their end.

        If this raises, nothing has changed and `new` is still the caller's.
        """
        successor = _Version(new)
        node = successor.handle._node
        while True:
            version = self._open_version()
            old = version.handle._node
            if node in owned([old, *list(self._draining)]):
                raise ValueError(f"{node.name!r} is a version of this slot, or is owned by one")
            self._draining[old] = None  # before it is replaced, so that a close cannot miss it
            replace = partial(version.successor.setdefault, None, successor)
            if always(replace, partial(self._retire, version, successor)) is successor:
                break
        for done in [each for each in list(self._draining) if each.state == DONE]:
            self._draining.pop(done, None)
        given: V = version.given
        return given

    @property
    def closed(self) -> bool:
        return self._latest().successor.get(None, False) is None

    def _nodes_to_close(self) -> list[Node]:
        while (version := self._latest()).successor.setdefault(None, None) is not None:
            pass
        return list(dict.fromkeys([version.handle._node, *list(self._draining)]))

    def _retire(self, version: _Version, successor: _Version) -> None:
        if version.successor.get(None) is successor:
            self._recent = successor
            close([version.handle._node], cancel=False, wait=False, timeout=inf, retire=True)

    def _latest(self) -> _Version:
        version = self._recent
        while (successor := version.successor.get(None)) is not None:
            version = successor
        return version

    def _open_version(self) -> _Version:
        version = self._latest()
        if version.successor.get(None, False) is None:
            error = ClosedError(f"the slot of {version.handle.name!r} is closed")
            raise silent_end() if is_cut_off() else error
        return version

    def _was_swapped(self, version: _Version, error: BaseException) -> bool:
        return isinstance(error, ClosedError) and self._latest() is not version

    def _with_current(self, use: Callable[[_Version], T]) -> T:
        while True:
            version = self._open_version()
            try:
                return use(version)
            except ClosedError as error:
                if not self._was_swapped(version, error):
                    raise


def _leased(value: Any, lease: Lease[Any]) -> Any:
    return value.__leased__(lease)


def _share(version: _Version) -> Any:
    return (version.given if hasattr(version.given, "share") else version.handle).share()
