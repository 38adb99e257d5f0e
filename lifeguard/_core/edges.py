"""Changing what a resource keeps, needs or belongs to, after it has been made."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from .._errors import BusyError
from .._gate import gate
from .._gate.terms import CYCLE, NEED, NEED_EVEN_IF_CLOSED, OWNER, REFUSED, TRANSFER, Reentered
from .close import close_logging_errors
from .collector import as_collector
from .node import Node
from .process import forever
from .sweep import Sweep
from .waiting import describe

_NEED, _INHERITED = object(), object()  # begin the keys of kept objects that are ours


def keep(node: Node, key: Hashable, obj: object) -> None:
    """A closed node still keeps: close may have begun after the caller gave C the pointer."""
    hash(key)
    resource = node.resource
    if _is_claimed(node) or not gate.replace(resource, resource.kept.setdefault(key, [None]), obj):
        raise node.refusal()


def _is_claimed(node: Node) -> bool:
    return node.is_share and (node.is_invalid or node.value is None)


class _Need:
    """An edge that lasts as long as this does. Kept, it outlives the calls that may use it."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.other: Node | None = None

    def __del__(self) -> None:
        if self.other is not None and self.node.value is not None:
            as_collector(_remove_need, (self.node, self.other))


def _remove_need(edge: tuple[Node, Node]) -> None:
    try:
        gate.relink(*edge, None, NEED, None)
    except Reentered:
        return gate.postpone(partial(as_collector, _remove_need, edge))
    _sweep_if_closed(edge[1])


def _sweep_if_closed(node: Node | None) -> None:
    if node is not None and node.closed and not node.has_dependants:
        Sweep([node]).park()


def need(node: Node, key: Hashable, other: Node | None, kind: int = NEED) -> None:
    hash(key)
    edge = None
    if other is not None:
        edge = _Need(node.resource)
        _relink(node, other, kind, None, f"{node.name!r} cannot need {other.name!r}")
        edge.other = other
    keep(node, (_NEED, key), edge)


def transfer(node: Node, to: Node) -> None:
    resource = node.resource
    former, bequest = resource.owner, partial(_bequeath, resource)
    _relink(node, to, TRANSFER, bequest, f"{node.name!r} cannot be transferred to {to.name!r}")
    _sweep_if_closed(former)


def _bequeath(node: Node, value: object) -> None:
    """In place of a transferred node's destructor: its owner takes on what C may still use."""
    heir = node.owner
    for other in node.needs:
        try:
            need(heir, (_INHERITED, other), other, NEED_EVEN_IF_CLOSED)
        except ValueError:  # it is the heir, or depends on the heir and so has to go first
            continue
    objects = [obj for (obj,) in list(node.kept.values()) if not isinstance(obj, _Need | None)]
    if objects:
        keep(heir, (_INHERITED, node.serial), objects)
    if node.options.free_status is not None:
        node.options.free_status(value)


def give_owner(node: Node, owner: Node) -> bool:
    """False if the owner is closed."""
    return gate.relink(node, None, owner, OWNER, None) != REFUSED or not owner.closed


def _relink(node: Node, other: Node, kind: int, destroy: object, subject: str) -> None:
    resource = node.resource
    answer = REFUSED if _is_claimed(node) else gate.relink(resource, None, other, kind, destroy)
    if answer == CYCLE:
        reason = "they are the same" if other is resource else f"{other.name!r} depends on it"
        raise ValueError(f"{subject}: {reason}, so that would make a cycle")
    if answer == REFUSED:
        is_gone = node.is_invalid or node.value is None or not other.closed
        raise (node if is_gone else other).refusal(f"{subject}: ")


def detach(node: Node) -> Any:
    resource, value = node.resource, node.value
    kept = resource.kept
    if gate.detach(node, resource, resource.options.free_status):
        if kept:
            forever.append(kept)
        close_logging_errors([node])
        return value
    if node.closed:
        raise node.refusal()
    users = [] if resource is node or resource.closed else [resource]
    users += [user for each in {node, resource} for user in each.dependants() if user is not node]
    names = ", ".join(repr(user.name) for user in users)
    reason = f"these refer to it: {names}" if users else "it is leased elsewhere"
    raise BusyError(f"cannot detach {node.name!r}; {reason}{describe({node, resource})}")
