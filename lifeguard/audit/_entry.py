"""What reports and snapshots say about one handle, lease or watched thing."""

import threading
from dataclasses import dataclass
from typing import Literal, TypeAlias

from .._core.node import DONE, PROCESS, Node
from .._gate import Holder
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
    if kind != "open" and node.stage != DONE:
        held_by += [f"a lease of {_who(h)}" for h in node.holders() if h[3]]
        held_by += [f"{_relation(user, node)} {user.name!r}" for user in list(node.holds)]
    return _describe(node, kind, origin_of(node), held_by)


def describe_lease(node: Node, holder: Holder) -> Entry:
    return _describe(node, "lease", holder[4], [_who(holder)])


def _describe(node: Node, kind: Kind, origin: Origin | None, held_by: list[str]) -> Entry:
    is_owned = node.owner is not PROCESS
    return Entry(
        kind,
        node.name,
        node.serial,
        node.owner.name if is_owned else None,
        node.owner.serial if is_owned else None,
        tuple(need.serial for need in node.needs),
        tuple(held_by),
        () if origin is None else lines(origin.stack),
    )


def _relation(user: Node, node: Node) -> str:
    return "its child" if user.owner is node else "its share" if user.is_share else "its dependant"


def _who(holder: Holder) -> str:
    ident, task = holder[:2]
    if ident is None:
        return "queued work"
    if (get_name := getattr(task, "get_name", None)) is not None:
        return f"task {get_name()!r}"
    names = (f"thread {thread.name!r}" for thread in threading.enumerate() if thread.ident == ident)
    return next(names, "a thread that has ended")
