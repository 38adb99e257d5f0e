"""Changing what a resource keeps, needs or belongs to, after it has been made.

C frees a transferred resource along with its **heir**, which may be long after its own node is
done. So whatever it keeps or needs, at the transfer or later, is given to each heir too.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any

from .._core.close import close_logging_errors
from .._core.collector import as_collector
from .._core.link import while_pinned
from .._core.node import Node, ShareNode, owned
from .._core.options import QUIET
from .._core.process import forever
from .._core.sweep import Sweep
from .._core.waiting import describe
from .._errors import BusyError
from .._gate import gate
from .._gate.terms import (
    CLOSED,
    CYCLE,
    NEED,
    NEED_EVEN_IF_CLOSED,
    OWNER,
    PIN,
    REFUSED,
    TRANSFER,
    TRANSFERRED,
    Reentered,
)
from .._threads.interrupts import always

_NEED, _INHERITED = object(), object()  # begin the keys of kept objects that are ours


class _Need:
    """An edge that lasts as long as this does. Kept, it outlives the calls that may use it."""

    edge: tuple[Node, Node] | None = None

    def __del__(self) -> None:
        if self.edge is not None and not _is_gone(self.edge[0]):
            as_collector(_remove_need, self.edge)


def keep(node: Node, key: Hashable, obj: object) -> None:
    """A closed node still keeps: close may have begun after the caller gave C the pointer."""
    hash(key)
    resource = node.resource
    cell = resource.kept.setdefault(key, [None])
    if heirs := _heirs(resource):  # a call on any of them can reach the old object
        gate.replace(heirs[-1], cell[:], None)
    if _is_gone(node) or not gate.replace(resource, cell, obj):
        raise node.refusal()
    _pass_on_kept(resource)


def need(node: Node, key: Hashable, other: Node | None) -> None:
    hash(key)
    resource, edge = node.resource, _Need()
    if other is not None:
        _relink(node, other, NEED, None, f"{node.name!r} cannot need {other.name!r}")
        edge.edge = resource, other
    keep(node, (_NEED, key), edge)
    _pass_on_need(resource, (resource.serial, key), other)


def transfer(node: Node, to: Node) -> None:
    resource, subject = node.resource, f"{node.name!r} cannot be transferred to {to.name!r}"
    former = resource.owner

    def change_owner() -> None:
        # An heir that has been given a need of this node is about to free the node itself.
        for heir in [to.resource, *_heirs(to.resource)]:
            edge = heir.kept.get((_INHERITED, resource), [None])[0]
            if isinstance(edge, _Need) and edge.edge is not None and not to.closed:
                gate.relink(*edge.edge, None, NEED, None)
                edge.edge = None
        _relink(node, to, TRANSFER, resource.options.free_status, subject)

    def pass_on() -> None:
        if resource.owner is to:
            _pass_on_kept(resource)
            for other in resource.needs:
                _pass_on_need(resource, other, other)
            _pass_on_off_loop(resource)

    move = partial(while_pinned, [resource], PIN, partial(always, change_owner, pass_on))
    if always(move, partial(_sweep_if_closed, former)) is not None:
        raise node.refusal(f"{subject}: ")


def give_owner(node: Node, owner: Node) -> bool:
    """False if the owner is closed."""
    answer = gate.relink(node, None, owner, OWNER, None)
    _pass_on_off_loop(node)
    return answer != REFUSED or not owner.closed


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


def _is_gone(node: Node) -> bool:
    return node.state > CLOSED or node.is_invalid


def _relink(node: Node, other: Node, kind: int, destroy: object, subject: str) -> None:
    resource = node.resource
    answer = REFUSED if _is_gone(node) else gate.relink(resource, None, other, kind, destroy)
    if answer == CYCLE:
        reason = "they are the same" if other is resource else f"{other.name!r} depends on it"
        raise ValueError(f"{subject}: {reason}, so that would make a cycle")
    if answer == REFUSED:
        raise (node if _is_gone(node) or not other.closed else other).refusal(f"{subject}: ")


def _remove_need(edge: tuple[Node, Node]) -> None:
    try:
        always(partial(gate.relink, *edge, None, NEED, None), partial(_sweep_if_closed, edge[1]))
    except Reentered:
        gate.postpone(partial(as_collector, _remove_need, edge))


def _sweep_if_closed(node: Node | None) -> None:
    if node is not None and node.closed and not node.has_dependants:
        Sweep([node]).park()


def _heirs(node: Node) -> list[Node]:
    heirs = []
    while node.skip == TRANSFERRED:
        heirs.append(node := node.owner.resource)
    return heirs


def _pass_on_kept(node: Node) -> None:
    """Each heir keeps the very dict of the one before, and so whatever is added to it."""
    for heir in _heirs(node):
        if node.kept:
            heir.kept.setdefault((_INHERITED, node.serial), [node.kept])
        node = heir


def _pass_on_need(node: Node, key: Hashable, other: Node | None) -> None:
    for heir in _heirs(node):
        hold: object = None
        if other is not None and other is not heir:
            hold = edge = _Need()
            if gate.relink(heir, None, other, NEED_EVEN_IF_CLOSED, None) != CYCLE:
                edge.edge = heir, other
            else:  # it depends on the heir, and so can last only until that is closed
                share = ShareNode(other.value, None, other.name, QUIET)
                gate.link(share, hold := gate.BaseHandle(), heir, (other,), (heir,))
        gate.replace(heir, heir.kept.setdefault((_INHERITED, key), [None]), hold)


def _pass_on_off_loop(node: Node) -> None:
    if node.off_loop:
        for each in owned([node]):
            each.off_loop = True
