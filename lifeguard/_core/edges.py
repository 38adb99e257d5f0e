"""Changing what a resource keeps, needs or belongs to, after it has been made.

C frees a transferred resource along with its **recipient**, which may be long after its own node is
done. So whatever it keeps or needs, at the transfer or later, is given to each recipient too.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any

from .._errors import BusyError
from .._gate import gate
from .._gate.terms import (
    ALONE,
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
from .._platform.interrupts import always, require_stack
from .close import close_logging_errors
from .collector import as_collector
from .holders import describe
from .link import while_pinned
from .node import Node, ShareNode, owned
from .options import QUIET
from .process import forever
from .sweep import Sweep

_NEED, _RECEIVED = object(), object()  # begin the keys of kept objects that are ours
_NEEDED_BY = object()  # the key of the recipients that get an edge to a node if it leaves them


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
    if recipients := _recipients(resource):  # a call on any of them can reach the old object
        gate.replace(recipients[-1], cell[:], None)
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
    for recipient in _recipients(resource):
        _receive_need(recipient, (resource.serial, key), other)


def transfer(node: Node, to: Node) -> None:
    require_stack()
    resource, subject = node.resource, f"{node.name!r} cannot be transferred to {to.name!r}"
    former = resource.owner
    lifted: list[tuple[Node, Hashable]] = []

    def lift(recipient: Node, key: Any) -> None:
        edge = recipient.kept.get(key, [None])[0]
        if type(edge) is _Need and edge.edge == (recipient, resource) and key[0] is _RECEIVED:
            lifted.append((recipient, key[1]))
            edge.edge = None
            gate.relink(recipient, resource, None, NEED, None)

    def change_owner() -> None:
        # A recipient that has been given a need of this node is about to free the node itself.
        for recipient in [to.resource, *_recipients(to.resource)]:
            lift(recipient, (_RECEIVED, resource))
            if recipient in resource.dependants():  # it may have come under a key of `need`
                for key in recipient.kept.copy():
                    lift(recipient, key)
        _relink(node, to, TRANSFER, resource.options.free_status, subject)

    def pass_on() -> None:
        for recipient, key in lifted:  # even if the transfer was refused
            _receive_need(recipient, key, resource)
        if resource.owner is to:
            _pass_on_kept(resource)
            for recipient in _recipients(resource):
                for other in resource.needs:
                    _receive_need(recipient, other, other)
            for user in list(resource.kept.get(_NEEDED_BY, [()])[0]):
                for recipient in [user, *_recipients(user)]:
                    _receive_need(recipient, resource, resource)
            _pass_on_off_loop(resource)

    move = partial(while_pinned, [resource, to], PIN, partial(always, change_owner, pass_on))
    if (gone := always(move, partial(_sweep_if_closed, former))) is not None:
        raise (node if gone is resource else to).refusal(f"{subject}: ")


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
        Sweep([node], ALONE, []).park()


def _recipients(node: Node) -> list[Node]:
    recipients = []
    while node.skip == TRANSFERRED:
        recipients.append(node := node.owner.resource)
    return recipients


def _pass_on_kept(node: Node) -> None:
    """Each recipient keeps the very dict of the one before, and so whatever is added to it."""
    for recipient in _recipients(node):
        if node.kept:
            recipient.kept.setdefault((_RECEIVED, node.serial), [node.kept])
        node = recipient


def _receive_need(recipient: Node, key: Hashable, other: Node | None) -> None:
    cell = recipient.kept.setdefault((_RECEIVED, key), [None])
    if type(held := cell[0]) is not _Need or held.edge != (recipient, other):
        gate.replace(recipient, cell, None if other is None else _hold(recipient, other))


def _hold(recipient: Node, other: Node) -> object:
    """What a recipient has to keep, so that `other` lasts as long as it does."""
    line = [other.resource, *_recipients(other.resource)]
    if recipient in line:  # they are freed together
        for each in line[: line.index(recipient)]:
            each.kept.setdefault(_NEEDED_BY, [set()])[0].add(recipient)
        return None
    edge = _Need()
    if gate.relink(recipient, None, other, NEED_EVEN_IF_CLOSED, None) != CYCLE:
        edge.edge = recipient, other
        return edge
    # It depends on the recipient, and so can last only until that is closed.
    share = ShareNode(other.value, None, other.name, QUIET)
    handle: object = gate.BaseHandle()
    gate.link(share, handle, recipient, (other,), (recipient,))
    return handle


def _pass_on_off_loop(node: Node) -> None:
    if node.off_loop:
        for each in owned([node]):
            each.off_loop = True
