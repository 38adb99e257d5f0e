"""A node as the core sees it: its name, its errors, and its place in the graph."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

from .._errors import ClosedError, ForkedError
from .._gate import gate
from .._gate.terms import CALL, DETACHED, INHERITED
from .._platform.loops import hush_event_loop
from .arguments import wrong_type
from .options import Options
from .process import process

by_age = attrgetter("serial")


class Adopted(NamedTuple):
    """The label of a node that `adopt` took. Unlike its options, that outlasts its destruction."""

    name: str
    by: str | None  # the name of the whole

    def explain(self) -> str:
        load = "the factory of an adopt()" if self.by is None else f"the load of {self.by!r}"
        return (
            f". {self.name!r} was made with no owner inside {load}, and ends with that. To share "
            "it, make it beforehand, or pass an owner= that was made beforehand"
        )


class Node(gate.Node):
    __slots__ = ()

    is_scope: ClassVar[bool] = False
    is_share: ClassVar[bool] = False
    is_view: ClassVar[bool] = False
    stands_apart: ClassVar[bool] = False  # its leases are no calls on its owner's resource
    is_library: ClassVar[bool] = False  # any destructor or hook may lease it

    label: str | type | Adopted  # the name, or the type to make one from
    options: Options
    trace: Any  # an audit's record, with `closed_at` (text or None) and `on_drop(node)`

    @property
    def name(self) -> str:
        label = self.label
        if isinstance(label, str):
            return label
        return label.name if isinstance(label, Adopted) else f"{label.__name__}#{self.serial}"

    @property
    def resource(self) -> Node:
        """The node that has the destructor."""
        resource: Node = self.needs[0] if self.is_share else self
        return resource

    @property
    def is_invalid(self) -> bool:
        """Whether a fork has made the resource unusable."""
        return self.skip == INHERITED and not self.reuse

    def take_lock_of(self, owner: Node) -> None:
        """A child with no lock of its own takes its owner's Lock, though not a Limit."""
        lock = owner.lock
        if self.lock is None and lock is not None and lock._reentrant and not self.stands_apart:
            self.lock = lock

    def freed_nothing(self) -> bool:
        """Whether a destructor that depends on this node can do without it."""
        return self.is_scope

    def lease_remains(self) -> Any:
        """A lease on what is still usable once this is destroyed. Only a library has any."""
        return None

    def calls(self) -> int:
        return sum(role == CALL for _, role, _ in self.leases())

    def children(self) -> list[Node]:
        return [node for node in self.dependants() if node.owner is self]

    def edges(self) -> list[Node]:
        return [other for other in (self.owner, *self.needs) if other is not None]

    def refusal(self, subject: str = "") -> BaseException:
        """The error for whoever finds this node closed."""
        if is_cut_off():
            return silent_end()
        if self.is_invalid and self.forked:
            return ForkedError(
                f"{subject}{self.name!r} was inherited through fork; make a new one in this "
                'process. A Handle or a proxy that is safe to share can have after_fork="reuse"'
            )
        state = "detached" if self.resource.skip == DETACHED else "closed"
        closed_at = self.trace and self.trace.closed_at
        where = f"; it was closed at {closed_at}" if closed_at else ""
        return ClosedError(f"{subject}{self.name!r} is {state}{where}{self._adoption()}")

    def _adoption(self) -> str:
        """Nobody asks for a handle to be adopted, so its close may come as a surprise."""
        node: Node | None = self
        while node is not None and node.closed:
            if isinstance(node.label, Adopted) and (node.owner is None or node.owner.closed):
                return node.label.explain()
            node = node.owner
        return ""


class ScopeNode(Node):
    __slots__ = ()
    is_scope = True


class ShareNode(Node):
    __slots__ = ()
    is_share = True


class ServiceNode(Node):
    """Of a pool or a cache, whose work runs on many threads whoever owns it."""

    __slots__ = ()
    stands_apart = True


class ViewNode(Node):
    """Stands for the arrays that are made from one view. Only their end closes it."""

    __slots__ = ()
    is_view = True


def find_handle(obj: object) -> Any:
    """The handle that an object is or has, or None. The C gate has a twin of this."""
    if isinstance(obj, gate.BaseHandle):
        return obj
    if type(obj).__module__ == "_cffi_backend":  # an attribute would be read through the pointer
        return None
    handle = getattr(obj, "handle", None)
    return handle if isinstance(handle, gate.BaseHandle) else None


def require_node(parameter: str, obj: object) -> Node:
    handle = obj if isinstance(obj, gate.BaseHandle) else find_handle(obj)
    if handle is None:
        raise wrong_type(parameter, "a handle, or an object with one as .handle", obj)
    node: Node = handle._node
    return node


def acting() -> list[tuple[Node, int]]:
    """The nodes whose destructor, status function or hook the caller is in, with that role."""
    found: list[tuple[Node, int]] = []
    if everyones := gate.acting():
        me = gate.current_holder()
        for node, role, holder in everyones:
            if holder.shares_stack_with(me):
                # A lease with no node marks code that has none of the rights of its callers.
                found = [] if node is None else [*found, (node, role)]
    return found


def is_cut_off() -> bool:
    """Whether the process is exiting, and the caller has no part in that.

    A destructor has, and so has whoever holds a lease on a handle that a destructor made.
    """
    if process.exiting is None or acting():
        return False
    holders = [holder for node in process.made_at_exit[:] for holder, _, _ in node.leases()]
    me = gate.current_holder()
    return not any(each and each.shares_stack_with(me) for each in (process.exiting, *holders))


def refusal(message: str) -> BaseException:
    """The error for whoever finds something closed that is not a handle."""
    return silent_end() if is_cut_off() else ClosedError(message)


def silent_end() -> BaseException:
    """What ends this thread or greenlet without a traceback."""
    hush_event_loop()
    if gate.current_holder().greenlet is None:
        return SystemExit()
    error: BaseException = sys.modules["greenlet"].GreenletExit()
    return error


def _reach(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    seen = dict.fromkeys(start)
    queue = list(seen)
    for node in queue:
        yield node
        for other in step(node):
            if other not in seen:
                seen[other] = None
                queue.append(other)


def above(nodes: Iterable[Node]) -> Iterator[Node]:
    """These nodes and all that they depend on, nearest first."""
    return _reach(nodes, Node.edges)


def below(nodes: Iterable[Node]) -> Iterator[Node]:
    """These nodes and all that depend on them."""
    return _reach(nodes, Node.dependants)


def owned(nodes: Iterable[Node]) -> Iterator[Node]:
    """These nodes and all that they own."""
    return _reach(nodes, Node.children)


def release_all(leases: list[Any]) -> None:
    """End leases, newest first. None stands for one that was refused.

    A step that Ctrl-C may cut short puts each lease straight into a list for this. One that was
    only in a variable would last as long as the traceback.
    """
    for lease in reversed(leases):
        if lease is not None:
            lease.release()
