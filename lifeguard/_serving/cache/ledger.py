"""Who took each of a cache's leases, and when each entry's last one ended.

A cache's lease is a plain Lease, and tells nobody when it ends. Dropping it does, which for a
`with` block is the same moment. So each lease has two weak references: one removes its record, and
one sets its entry's `last_busy`. Their callbacks are C, since Python ones would swallow a Ctrl-C.

Nothing is destroyed on the ledger's word. It serves only to time idleness and to find deadlocks.
"""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from types import MethodType
from typing import TYPE_CHECKING, Any
from weakref import ref

from ..._errors import ClosedError
from ..._gate import Lease
from ..._gate.holder import Holder

if TYPE_CHECKING:
    from .entry import Entry

_clock = iter(monotonic, None)


class Ledger:
    def __init__(self) -> None:
        self.records: dict[ref[Lease[Any]], tuple[Entry, Holder, object] | None] = {}
        self.forget = self.records.pop

    def look(self) -> list[tuple[Entry, Lease[Any], Holder]]:
        """The leases that have not ended. Also brings each `last_busy` up to date."""
        found = []
        for weak, record in self.records.copy().items():
            if record is not None and (lease := weak()) is not None:
                entry, holder, _ = record
                entry.last_busy = monotonic()
                try:
                    lease.value  # noqa: B018
                    found.append((entry, lease, holder))
                except ClosedError:  # released but not dropped, at some time since the last look
                    self.records[weak] = None  # its callback is still to pop it
        return found


def stamp_of(entry: Entry) -> Callable[[object], object]:
    """`lambda _: setattr(entry, "last_busy", monotonic())`, made of C functions alone."""
    set_last_busy = MethodType(vars(type(entry))["last_busy"].__set__, entry)
    return MethodType(next, map(set_last_busy, _clock))
