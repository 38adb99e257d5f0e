"""What lifeguard should do, with no threads and no cleverness.

A reference is ready once it is closed, has no lease, and nothing that is not done refers to it.
"""

from dataclasses import dataclass, field
from itertools import pairwise, product

PLACES = 2  # of the one Limit


@dataclass(eq=False)
class Reference:
    """The model of one handle, or of a view."""

    name: str
    owner: "Reference | None"
    needs: list
    source: "Reference | None" = None  # of a share: the reference that has the destructor
    is_scope: bool = False
    is_view: bool = False
    is_limited: bool = False
    fails: bool = False
    handle: object = None  # None once dropped
    node: object = None
    pointer: object = None  # of its callback
    callbacks: int = 0  # how many have begun
    closed: bool = False
    retires: bool = False  # it has been given to the slot
    retiring: list = field(default_factory=list)  # the trees whose close left what it owns open
    detached: bool = False
    transferred: bool = False
    done: bool = False
    calls: list = field(default_factory=list)
    pins: list = field(default_factory=list)
    keyed_needs: dict = field(default_factory=dict)
    givers: dict = field(default_factory=dict)  # by key, those who passed a need on to it
    former_needs: list = field(default_factory=list)  # each with the leases that it lasts for

    @property
    def resource(self):
        return self.source or self

    @property
    def leases(self):
        return self.calls + self.pins

    @property
    def all_needs(self):
        former = [need for need, leases in self.former_needs if any(e.is_held for e in leases)]
        return [*self.needs, *filter(None, self.keyed_needs.values()), *former]

    @property
    def edges(self):
        return [other for other in (self.owner, self.source, *self.all_needs) if other]

    @property
    def has_destructor(self):
        is_skipped = self.detached or self.transferred
        return not (self.source or self.is_scope or self.is_view or is_skipped)

    @property
    def heirs(self):
        """What its resource has been transferred to, and what that has, and so on."""
        resource = self.resource
        return [resource.owner.resource, *resource.owner.heirs] if resource.transferred else []

    @property
    def last_heir(self):
        """The resource whose destructor frees this one."""
        return [self.resource, *self.heirs][-1]

    def above(self):
        """Itself, and all that it depends on."""
        found = [self]
        for each in found:
            found += [other for other in dict.fromkeys(each.edges) if other not in found]
        return found

    def is_owned_by(self, other):
        return self is other or (self.owner is not None and self.owner.is_owned_by(other))


@dataclass(eq=False)
class Lease:
    """The model of a call, or of a callback's pin."""

    reference: Reference
    fails: bool = False
    lease: object = None
    thread: object = None  # the future of the thread that waits for it, or is in the callback
    place: object = None
    is_held: bool = True
    cancelled: bool = False
    hook_runs: int = 0


class Model:
    def __init__(self):
        self.references = []
        self.line = []  # the calls that wait for a place

    @property
    def held(self):
        return [each for each in self.references if each.handle is not None and not each.is_view]

    @property
    def views(self):
        return [each for each in self.references if each.is_view and not each.closed]

    @property
    def calls(self):
        return [call for each in self.references for call in each.calls]

    @property
    def pins(self):
        return [pin for each in self.references for pin in each.pins]

    @property
    def is_full(self):
        return len({call.place for call in self.calls} - {None}) >= PLACES

    @property
    def is_waiting(self):
        """Whether some close may have yet to destroy what is ready, as it waits for a lease."""
        return any(
            each.closed and (each.leases or (each.is_limited and self.is_full and not each.done))
            for each in self.references
        )

    def users(self, reference):
        return [each for each in self.references if not each.done and reference in each.edges]

    def tree(self, root):
        return [each for each in self.references if not each.done and each.is_owned_by(root)]

    def children(self, owner):
        return [each for each in self.references if not each.done and each.owner is owner]

    def mark(self, tree):
        for each in tree:
            each.closed = True
            for call in each.calls:
                call.cancelled = True

    def mark_gracefully(self, reference, tree):
        """What a version owns stays open while the version has calls."""
        reference.closed = True
        if reference.retires and reference.calls:
            reference.retiring.append(tree)
        else:
            for child in self.children(reference):
                self.mark_gracefully(child, tree)

    def retire(self, is_closed):
        """Close what versions own, once their leases have ended.

        A close drains one reference at a time, so it may put that off while others are leased.
        """
        for version in self.references:
            if version.retiring and not version.calls:
                children = self.children(version)
                is_due = any(self._is_drained(tree) for tree in version.retiring)
                if is_due or all(map(is_closed, children)):
                    trees, version.retiring = version.retiring, []
                    for tree, child in product(trees, children):
                        self.mark_gracefully(child, tree)
                    return self.retire(is_closed)

    def _is_drained(self, tree):
        return not any(each.closed and each.leases for each in tree)

    def ready(self):
        """Newest first."""
        left = [each for each in reversed(self.references) if not each.done]
        used = {other for each in left for other in each.edges}
        return [each for each in left if each.closed and not each.leases and each not in used]

    def settle(self, is_chosen=bool):
        """Finish the ready references. Returns those that have a destructor, in order."""
        finished = []
        while ready := next(filter(is_chosen, self.ready()), None):
            ready.done = True
            finished += [ready] if ready.has_destructor else []
        return finished

    def need(self, resource, key, other):
        self._replace_need(resource, key, other, resource.last_heir)
        self._pass_on(resource, (resource, key), other)

    def branch(self, trunk, call):
        """It is the same call, so it may still be using a need that was replaced."""
        for each in self.references:
            for _, leases in each.former_needs:
                if trunk in leases:
                    leases.append(call)

    def transfer(self, resource, to):
        self._take_needs_back(resource)
        resource.owner, resource.transferred = to, True
        for other in resource.all_needs:
            self._pass_on(resource, other, other)

    def _pass_on(self, resource, key, other):
        for giver, heir in pairwise([resource, *resource.heirs]):
            if heir.keyed_needs.get(key) is not other:
                self._replace_need(heir, key, None if other is heir else other, heir)
                heir.givers[key] = set()
            heir.givers.setdefault(key, set()).add(giver)

    def _take_needs_back(self, resource):
        """A former heir keeps a need only if something else has given it the same."""
        line = [resource, *resource.heirs]
        for key in [key for heir in line[1:2] for key in heir.givers]:
            for giver, heir in pairwise(line):
                if not heir.keyed_needs.get(key) or giver not in heir.givers[key]:
                    break
                heir.givers[key].remove(giver)
                if heir.givers[key]:
                    break
                heir.keyed_needs[key] = None

    def _replace_need(self, resource, key, other, reached_through):
        former, resource.keyed_needs[key] = resource.keyed_needs.get(key), other
        if former is not None:
            # It also lasts for those in line behind a lease on the same reference.
            leases = self.calls + self.pins + [each for each in self.line if each.reference.leases]
            leases = [each for each in leases if reached_through in each.reference.above()]
            resource.former_needs.append((former, leases))

    def refs(self, reference):
        family = {each for each in self.references if each.resource is reference.resource}
        users = {user for each in family for user in self.users(each)} - family
        return sum(not each.closed for each in family) + len(users)
