"""What reports and snapshots say about one handle, lease or watched thing."""

import threading
from dataclasses import dataclass
from typing import Literal, TypeAlias

from .._core.node import Node
from .._gate.holder import Holder
from .._gate.terms import CALL, DONE, LeaseInfo
from ._recorder import Origin, origin_of
from ._stack import Line, lines, users_line

Kind: TypeAlias = Literal[
    "open", "closed", "dropped", "lease", "fd", "thread", "child", "map", "memory", "instance"
]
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


def describe_handle(node: Node, kind: Kind) -> Entry:
    held_by = []
    if kind != "open" and node.state != DONE:
        held_by += [
            f"a lease of {_who(holder)}" for holder, role, _ in node.leases() if role == CALL
        ]
        held_by += [f"{_relation(user, node)} {user.name!r}" for user in node.dependants()]
    return _describe(node, kind, origin_of(node), held_by)


def describe_lease(node: Node, lease: LeaseInfo) -> Entry:
    holder, _, origin = lease
    return _describe(node, "lease", origin, [_who(holder)])


def _describe(node: Node, kind: Kind, origin: Origin | None, held_by: list[str]) -> Entry:
    owner = node.owner
    return Entry(
        kind,
        node.name,
        node.serial,
        owner and owner.name,
        owner and owner.serial,
        tuple(need.serial for need in node.needs),
        tuple(held_by),
        () if origin is None else lines(origin.stack),
    )


def _relation(user: Node, node: Node) -> str:
    return "its child" if user.owner is node else "its share" if user.is_share else "its dependant"


def _who(holder: Holder | None) -> str:
    if holder is None:
        return "queued work"
    if (task := holder.task_name) is not None:
        return f"task {task!r}"
    ident = holder.ident
    names = (f"thread {thread.name!r}" for thread in threading.enumerate() if thread.ident == ident)
    return next(names, "a thread that has ended")
