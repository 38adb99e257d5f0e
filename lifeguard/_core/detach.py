"""Giving a resource away.

Detaching must fail, and change nothing, if anyone else is using the resource. So it makes a claim
as a destructor would, having first made the gate slow: a lease that arrives meanwhile then votes
against the claim.
"""

from typing import Any

from .._errors import BusyError
from .atomic import always, vote
from .busy import describe_holders
from .close import close_logging_errors
from .destroy import withdraw
from .node import Fate, Node, claims, kept
from .state import forever, here


def detach(node: Node) -> Any:
    resource, value = node.resource, node.value
    claim: list[object] = [here.thread]

    def take() -> bool:
        node.slow = True
        if claims.setdefault(node, claim) is not claim or node.closed:
            return False
        if _is_used_elsewhere(node) or not vote(claim, True):
            return False
        if resource in kept:
            forever.append(kept[resource])
        resource.destroy, resource.fate = None, resource.fate or Fate.DETACHED
        node.close()
        return True

    if always(take, lambda: withdraw(node, claim)):
        close_logging_errors(node)
        return value
    if node.closed:
        raise node.refusal()
    users = ", ".join(repr(user.name) for user in _other_users(node))
    reason = f"these refer to it: {users}" if users else "it is leased elsewhere"
    raise BusyError(f"cannot detach {node.name!r}; {reason}{describe_holders({node, resource})}")


def _other_users(node: Node) -> list[Node]:
    resource = node.resource
    users = [] if resource is node or resource.closed else [resource]
    for holder in dict.fromkeys([node, resource]):
        users += [user for user in list(holder.holds) if user is not node]
    return users


def _is_used_elsewhere(node: Node) -> bool:
    # A closed resource gains no lease or hold but through one that it has, or through this share.
    if not (node.resource is node or node.resource.closed):
        return True
    holders = [holder for each in {node, node.resource} for holder in each.holders()]
    return not all(mine for _, _, mine, _, _ in holders) or bool(_other_users(node))
