"""The current version of a resource.

Each version is a ballot, `[version]`, on which swaps vote for its successor and a close votes for
None. So exactly one of them replaces it, and nobody waits.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, Generic, TypeVar

from .._core.atomic import always, vote
from .._core.close import close
from .._core.handle import Closeable, Handle, HasHandle, require_handle
from .._core.node import DONE, Node, is_cut_off, owned
from .._core.options import OFF_LOOP
from .._errors import ClosedError
from .._gate import Lease

T = TypeVar("T")
V = TypeVar("V", bound=Handle[Any] | HasHandle[Any])


class Slot(Closeable, Generic[V]):
    """Holds one handle at a time, and closes each version that it is done with."""

    __module__ = "lifeguard"

    def __init__(self, handle: V) -> None:
        _adopt(handle)
        self._recent: list[Any] = [handle]  # the current ballot, or one that leads to it
        self._draining: dict[Node, None] = {}

    def lease(
        self, *, on_cancel: Callable[[], object] | None = None, handoff: bool = False
    ) -> Lease[Any]:
        """Lease the current version. A swap never makes this fail."""
        lease: Lease[Any] | None = None
        try:
            lease = self._with_current(
                lambda version: _handle(version).lease(on_cancel=on_cancel, handoff=handoff)
            )
            if hasattr(type(lease.value), "__leased__"):
                lease._view = lease.value.__leased__
            return lease
        except BaseException:
            if lease is not None:
                lease.release()
            raise

    def current(self) -> V:
        """A share of the current version. It outlives swaps, and is the caller's to close."""
        share: V = self._with_current(_share)
        return share

    def swap(self, new: V) -> V:
        """Make `new` current, and return the old version, closed. Its calls run to their end.

        If this raises, nothing has changed and `new` is still the caller's.
        """
        node, successor = _adopt(new), [new]
        while True:
            ballot = self._open_ballot()
            old = _handle(ballot[0])._node
            if node in owned([old]):
                raise ValueError(f"{node.name!r} is the current version, or is owned by it")
            self._draining[old] = None  # before the vote, so that a close cannot miss it
            retire = partial(self._retire, ballot, old, successor)
            if always(partial(vote, ballot, successor), retire) is successor:
                break
        for done in [each for each in list(self._draining) if each.stage == DONE]:
            self._draining.pop(done, None)
        version: V = ballot[0]
        return version

    @property
    def closed(self) -> bool:
        return self._ballot()[1:2] == [None]

    def _nodes_to_close(self) -> list[Node]:
        while vote(ballot := self._ballot(), None) is not None:
            pass
        return list(dict.fromkeys([_handle(ballot[0])._node, *list(self._draining)]))

    def _retire(self, ballot: list[Any], old: Node, successor: list[Any]) -> None:
        if len(ballot) > 1 and ballot[1] is successor:
            self._recent = successor
            _keep_off_loops(old)  # it may have gained children
            close([old], cancel=False, wait=False, timeout=inf)

    def _ballot(self) -> list[Any]:
        ballot = self._recent
        while len(ballot) > 1 and ballot[1] is not None:
            ballot = ballot[1]
        return ballot

    def _open_ballot(self) -> list[Any]:
        ballot = self._ballot()
        if ballot[1:2] == [None]:
            name = _handle(ballot[0]).name
            raise SystemExit if is_cut_off() else ClosedError(f"the slot of {name!r} is closed")
        return ballot

    def _with_current(self, use: Callable[[Any], T]) -> T:
        while True:
            ballot = self._open_ballot()
            try:
                return use(ballot[0])
            except ClosedError:
                if self._ballot() is ballot:  # closed, and not by a swap
                    raise


def _handle(version: object) -> Handle[Any]:
    return require_handle("a slot's version", version)


def _share(version: Any) -> Any:
    return (version if hasattr(version, "share") else _handle(version)).share()


def _adopt(version: object) -> Node:
    node = _handle(version)._node
    if node.closed:
        raise node.refusal()
    _keep_off_loops(node)
    return node


def _keep_off_loops(version: Node) -> None:
    """Any request may be the last lease out, and so be left to run these destructors."""
    for node in owned({version, version.resource}):
        with node.pin():
            if not node.is_taken() and node.options.place is None and node.destroy is not None:
                node.options = replace(node.options, place=OFF_LOOP)
