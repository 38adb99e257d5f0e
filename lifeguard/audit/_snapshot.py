"""The handles of this process at one time."""

from dataclasses import dataclass

from .._core.records import live_records
from ._entry import Entry, describe_handle
from ._formats import dot, json_document, record
from ._text import tree


@dataclass(frozen=True)
class Snapshot:
    """The handles that were open, or closed but not yet destroyed, oldest first."""

    __module__ = "lifeguard.audit"

    handles: tuple[Entry, ...]

    def tree(self) -> str:
        """Each handle under its owner, as text."""
        return tree(self.handles, grouped=False)

    def to_json(self) -> str:
        return json_document("handles", [record(entry) for entry in self.handles])

    def to_dot(self) -> str:
        """The graph of owners and needs, for Graphviz."""
        return dot(self.handles)


def snapshot() -> Snapshot:
    """Describe every handle, without stopping or delaying any other thread.

    A handle that is made or destroyed meanwhile may be left out, but the owner and needs of each
    one that is listed are listed too.
    """
    entries = [
        describe_handle(handle, "closed" if handle.is_closed else "open")
        for handle in live_records()
    ]
    return Snapshot(tuple(entries))
