"""A version that drains: what a Slot holds, and what a cache's entry is.

Requests lease the version, and use what it owns. So once it is replaced it takes no new requests,
but what it owns stays open until the old ones have ended. Any of them may be the last lease out,
and so be left with its destructors, which therefore never run on an event loop.
"""

from typing import Any

from .._gate.terms import DONE
from .close import retire
from .handle import Handle
from .node import Node, owned

_FEW = 16


def make_version(handle: Handle[Any]) -> None:
    """Raises ClosedError if the handle is closed."""
    node = handle._node
    if node.closed:
        raise node.refusal()
    node.retires = True
    keep_off_loop(handle)


def keep_off_loop(handle: Handle[Any]) -> None:
    """This covers all that the resource owns. What is made later takes it from its owner."""
    for each in owned([handle._node, handle._node.resource]):
        each.off_loop = True


def retire_version(handle: Handle[Any]) -> None:
    """Close it, without waiting for its requests or cancelling them."""
    retire([handle._node])


def value_type(handle: Handle[Any]) -> type:
    return type(handle._node.value)


class Draining:
    """Versions that have been replaced, and may not have been destroyed yet."""

    def __init__(self) -> None:
        self._nodes: dict[Node, None] = {}
        self._prune_at = _FEW

    def add(self, handle: Handle[Any]) -> None:
        if len(self._nodes) >= self._prune_at:  # only each time it has doubled
            for node in self._nodes.copy():
                if node.state == DONE:
                    self._nodes.pop(node, None)
            self._prune_at = max(_FEW, 2 * len(self._nodes))
        self._nodes[handle._node] = None

    def reaches(self, current: Handle[Any], handle: Handle[Any]) -> bool:
        """Whether `handle` is `current` or one of these versions, or is owned by one."""
        node: Node | None = handle._node
        while node is not None and node is not current._node and node not in self._nodes:
            node = node.owner
        return node is not None

    def together_with(self, current: Handle[Any]) -> list[Node]:
        """What `Closeable._roots` is to return."""
        return list({current._node: None, **self._nodes.copy()})
