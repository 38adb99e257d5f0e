"""Objects that C points at, and that must live as long as it may."""

from contextlib import suppress

from .node import Node, below, claims, kept


class _Kept:
    """Compared by identity, whatever the object's own `==` does."""

    __slots__ = ("obj",)

    def __init__(self, obj: object) -> None:
        self.obj = obj


def keep(node: Node, key: object, obj: object) -> None:
    hash(key)
    # A closed node still keeps: close may have begun after the caller gave C the pointer.
    with node.pin():
        if node.is_taken() or node.is_invalid:
            raise node.refusal()
        versions = kept.setdefault(node.resource, {}).setdefault(key, [])
        versions.append(_Kept(obj))
        for old in versions[:-1]:
            # A call on a share, a child or a dependant can reach the old object too.
            for user in below([node.resource]):
                if user.busy:
                    user.attach(old)
                # So can a destructor. It starts after its claim's vote, and the claim outlives it.
                if len(claim := claims.get(user, [])) > 1:
                    claim.append(old)
            with suppress(ValueError):  # a concurrent keep has removed it
                versions.remove(old)
