"""Changing what a resource keeps, needs or belongs to, after it has been made.

C frees a transferred resource along with its **recipient**, which may be long after its own node is
done. So whatever it keeps or needs, at the transfer or later, is given to each recipient too. If
it is transferred again, its needs are taken back, or they could tie the new recipient in a cycle.

A line of recipients can be long, so a gift goes up it only as far as a recipient that has passed
the same gift on before. That is noted once the whole line has it, so a repeat after Ctrl-C does not
stop short. The line may grow at its top just as a gift is going up:

    gift       is given to a recipient, then looks for that one's recipient
    transfer   sets the recipient, then passes on all that the node has been given

At least one of them sees the other's step.
"""

from collections.abc import Hashable, Iterator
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
from .._platform.interrupts import always, require_stack, work_off
from .close import close_logging_errors
from .collector import as_collector
from .heirs import heir_of
from .holders import describe
from .link import while_pinned
from .node import Node, ShareNode, owned
from .options import QUIET
from .process import forever
from .sweep import Sweep

_NEED, _RECEIVED = object(), object()  # begin the keys of kept objects that are ours
_NEEDED_BY = object()  # the key of the recipients that get an edge to a node if it leaves them
_HELD_BY = object()  # the key of the recipients that have such an edge, each with the edge's key
_GIVEN = object()  # the key of the keys under which a node has given needs to its recipient


class _Need:
    """An edge that lasts as long as this does. Kept, it outlives the calls that may use it."""

    edge: tuple[Node, Node] | None = None

    def __del__(self) -> None:
        if self.edge is not None and not _is_gone(self.edge[0]):
            as_collector(_remove_need, self.edge)


class _ReceivedNeed(_Need):
    """A recipient's edge. The node that it leads to lists it, for `transfer` to find."""

    is_passed_on = False
    listed_in: dict[int, tuple[Node, Hashable]] | None = None

    def __init__(self) -> None:
        self.givers: set[int | None] = set()  # by serial; None stands for one that is not known

    def __del__(self) -> None:
        if self.listed_in is not None:
            self.listed_in.pop(id(self), None)
        super().__del__()


class _ReceivedObjects:
    """The very dict that a node keeps its objects in, and so whatever is added to it."""

    is_passed_on = False

    def __init__(self, kept: object) -> None:
        self.kept = kept


def keep(node: Node, key: Hashable, obj: object) -> None:
    """A closed node still keeps: close may have begun after the caller gave C the pointer."""
    hash(key)
    resource = node.resource
    cell = resource.kept.setdefault(key, [None])
    if cell[0] is not None and resource.skip == TRANSFERRED:
        *_, last = _recipients(resource)  # a call on any of them can reach the old object
        gate.replace(last, cell[:], None)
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
    if (heir := heir_of(resource)) is not None:
        _receive_need(heir, key, other)


def transfer(node: Node, to: Node) -> None:
    require_stack()
    resource, subject = node.resource, f"{node.name!r} cannot be transferred to {to.name!r}"
    former, was_off_loop = resource.owner, resource.off_loop
    former_recipient = next(_recipients(resource), None)
    lifted: list[tuple[Node, Hashable]] = []

    def lift_needs() -> None:
        """A recipient that has been given a need of this node is about to free the node itself."""
        holders = resource.kept.get(_HELD_BY, [{}])[0].copy()
        line = set(_line(to.resource)) if holders else set()
        for recipient, key in holders.values():
            edge = recipient.kept.get((_RECEIVED, key), [None])[0]
            if recipient in line and _is_edge(edge, recipient, resource):
                lifted.append((recipient, key))
                edge.edge = None
                gate.relink(recipient, resource, None, NEED, None)

    def change_owner() -> None:
        lift_needs()
        _relink(node, to, TRANSFER, resource.options.free_status, subject)

    def pass_on() -> None:
        for recipient, key in lifted:  # even if the transfer was refused
            _receive_need(recipient, key, resource)
        if resource.owner is to:
            if former_recipient is not None:
                _take_needs_back(resource, former_recipient)
            _pass_on_kept(resource)
            for other in resource.needs:
                _pass_on_need(resource, other, other)
            for user in list(resource.kept.get(_NEEDED_BY, [()])[0]):
                for recipient in _line(user):  # even those that have passed it on, in vain
                    _receive_need(recipient, resource, resource)
            if not was_off_loop:
                _pass_on_off_loop(resource)
            pass_on_lock(resource)

    move = partial(while_pinned, [resource, to], PIN, partial(always, change_owner, pass_on))
    if (gone := always(move, partial(_sweep_if_closed, former))) is not None:
        raise (node if gone is resource else to).refusal(f"{subject}: ")


def give_owner(node: Node, owner: Node) -> bool:
    """False if the owner is closed."""
    answer = gate.relink(node, None, owner, OWNER, None)
    _pass_on_off_loop(node)
    pass_on_lock(node)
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


def _recipients(node: Node) -> Iterator[Node]:
    while node.skip == TRANSFERRED:
        node = node.owner.resource
        yield node


def _line(node: Node) -> Iterator[Node]:
    yield node
    yield from _recipients(node)


def _own_entry(node: Node, key: Hashable, default: Any) -> Any:
    return node.kept.setdefault(key, [default])[0]


def _is_edge(held: object, node: Node, other: Node | None) -> bool:
    return isinstance(held, _Need) and held.edge == (node, other)


def _pass_on_kept(node: Node) -> None:
    if not node.kept:
        return
    gifts = []
    for recipient in _recipients(node):
        gift = _own_entry(recipient, (_RECEIVED, node.serial), _ReceivedObjects(node.kept))
        if gift.is_passed_on:
            break
        gifts.append(gift)
        node = recipient
    for gift in gifts:
        gift.is_passed_on = True


def _pass_on_need(node: Node, key: Hashable, other: Node | None) -> None:
    gifts: list[_ReceivedNeed] = []
    for recipient in _recipients(node):
        _own_entry(node, _GIVEN, set()).add(key)
        gift = _receive_need(recipient, key, other, node.serial)
        node = recipient
        if not isinstance(gift, _ReceivedNeed):  # this one could not have an edge
            gifts.clear()
        elif gift.is_passed_on:
            break
        else:
            gifts.append(gift)
    if key is other:  # under any other key, a recipient further up may have it replaced
        for gift in gifts:
            gift.is_passed_on = True


def _receive_need(
    recipient: Node, key: Hashable, other: Node | None, giver: int | None = None
) -> object:
    cell = recipient.kept.setdefault((_RECEIVED, key), [None])
    if not _is_edge(cell[0], recipient, other):
        gate.replace(recipient, cell, None if other is None else _hold(recipient, key, other))
    if isinstance(gift := cell[0], _ReceivedNeed):
        gift.givers.add(giver)
    return gift


def _take_needs_back(node: Node, former: Node) -> None:
    """At once, and not when the calls on `former` end: the node has its own edges meanwhile."""
    for key in node.kept.get(_GIVEN, [set()])[0].copy():
        giver = node
        for recipient in _line(former):
            gift = recipient.kept.get((_RECEIVED, key), [None])[0]
            if not isinstance(gift, _ReceivedNeed):
                break
            gift.givers.discard(giver.serial)
            if gift.givers:
                break
            edge, gift.edge = gift.edge, None
            if edge is not None:
                _remove_need(edge)
            giver = recipient


def _hold(recipient: Node, key: Hashable, other: Node) -> object:
    """What a recipient has to keep, so that `other` lasts as long as it does."""
    edge = _ReceivedNeed()
    edge.listed_in = listed_in = _own_entry(other, _HELD_BY, {})
    listed_in[id(edge)] = recipient, key
    if gate.relink(recipient, None, other, NEED_EVEN_IF_CLOSED, None) != CYCLE:
        edge.edge = recipient, other
        return edge
    line = list(_line(other.resource))
    if recipient in line:  # they are freed together
        for each in line[: line.index(recipient)]:
            _own_entry(each, _NEEDED_BY, set()).add(recipient)
        return None
    # It depends on the recipient, and so can last only until that is closed.
    share = ShareNode(other.value, None, other.name, QUIET)
    handle: object = gate.BaseHandle()
    gate.link(share, handle, recipient, (other,), (recipient,))
    return handle


def _pass_on_off_loop(node: Node) -> None:
    if node.off_loop:
        for each in owned([node]):
            each.off_loop = True


def pass_on_lock(node: Node) -> None:
    """A node takes its new owner's Lock, as a new child does, from its next lease on."""
    if node.lock is not None or node.owner is None:
        return
    lockless = [node]

    def take_lock(each: Node) -> None:
        each.take_lock_of(_source_of_lock(each))
        if each.lock is not None:
            heirs = [other for other in each.dependants() if _source_of_lock(other) is each]
            lockless.extend(heir for heir in heirs if heir.lock is None)

    work_off(lockless, take_lock)


def _source_of_lock(node: Node) -> Any:
    return node.resource if node.is_share else node.owner
