"""What reports and snapshots say about one handle, lease or watched thing."""

from dataclasses import dataclass
from time import monotonic
from typing import Literal, TypeAlias

from .._core.records import LeaseRecord, Record, who
from ._recorder import Origin, origin_of
from ._stack import Line, lines, users_line

Kind: TypeAlias = Literal[
    "open", "closed", "dropped", "lease",
    "fd", "thread", "child", "task", "temp", "ipc", "map", "memory", "instance",
]  # fmt: skip
HANDLES = ("open", "closed", "dropped")


@dataclass(frozen=True)
class Entry:
    """Plain data: it keeps nothing alive. A lease has the name, id and owner of its handle."""

    __module__ = "lifeguard.audit"

    kind: Kind
    name: str
    id: int | None = None  # unique among this process's handles; None for a watched thing
    owner: str | None = None  # None if the process owns it
    owner_id: int | None = None
    needs: tuple[int, ...] = ()  # ids; a share needs its resource
    held_by: tuple[str, ...] = ()  # who has the lease, or what delays a closed handle's destructor
    stack: tuple[Line, ...] = ()  # innermost first; empty if no audit saw it made
    detail: str = ""  # of a watched thing: its size or state

    @property
    def where(self) -> Line | None:
        """The user's line that made it."""
        return users_line(self.stack)


def describe_handle(record: Record, kind: Kind) -> Entry:
    held_by = []
    for holder, began in record.calls():
        if began is not None:  # a cache's entry, which is told of even while it is open
            held_by.append(f"a lease of {who(holder)} for {monotonic() - began:.1f} s")
        elif kind != "open" and not record.is_done:
            held_by.append(f"a lease of {who(holder)}")
    if kind != "open" and not record.is_done:
        held_by += [f"{_relation(user, record)} {user.name!r}" for user in record.dependants()]
    return _describe(record, kind, origin_of(record), held_by)


def describe_lease(record: Record, lease: LeaseRecord) -> Entry:
    return _describe(record, "lease", lease.note, [who(lease.holder)])


def _describe(record: Record, kind: Kind, origin: Origin | None, held_by: list[str]) -> Entry:
    owner = record.owner
    return Entry(
        kind,
        record.name,
        record.id,
        None if owner is None else owner.name,
        None if owner is None else owner.id,
        tuple(need.id for need in record.needs()),
        tuple(held_by),
        () if origin is None else lines(origin.stack),
    )


def _relation(user: Record, record: Record) -> str:
    if user.owner == record:
        return "its child"
    return "its share" if user.is_share else "its dependant"
