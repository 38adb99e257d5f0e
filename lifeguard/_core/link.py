"""Putting a new node into the graph, and closing it when its handle is dropped."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from math import inf
from typing import Any, TypeVar

from .._gate import gate
from .._gate.terms import ALONE, CLEANUP, GRACEFUL, PIN
from .._platform.interrupts import always, require_stack
from .close import close_logging_errors, run_close
from .holders import has_a_place, stands_still
from .log import log
from .node import Node, above, is_cut_off, release_all, silent_end
from .options import DropAware, StatusFunctions
from .process import forever, process

T = TypeVar("T")

# Called with each node that is made with no owner, in the context of whoever sets it.
on_ownerless: ContextVar[Callable[[Node], object] | None] = ContextVar(
    "lifeguard.ownerless", default=None
)


def link(
    handle: Any,
    node: Node,
    owner: Node | None,
    needs: tuple[Node, ...],
    must_be_open: tuple[Node, ...] | None = None,
) -> None:
    """Make `node` the record of `handle`, or raise if its owner or a need is closed."""
    if process.before_destructors is not None and node.destroy is not None:
        process.before_destructors()
    if (closed := gate.link(node, handle, owner, needs, must_be_open)) is not None:
        if not node.is_share:
            _destroy_latecomer(handle, node, owner, needs)
        raise closed.refusal(f"cannot make {node.name!r}: ")
    if (observer := process.observer) is not None:
        observer.made(node)
    # The exit sets `exiting` and then lists the nodes, and we have added a node and now look at
    # `exiting`. So a node that the exit misses is turned away here.
    if process.exiting is not None:
        if is_cut_off():
            _turn_away(node)
            raise silent_end()
        process.made_at_exit.append(node)
    if owner is None and (collect := on_ownerless.get()) is not None:
        collect(node)


def while_pinned(nodes: list[Node], role: int, work: Callable[[], T]) -> T | Node:
    """Call `work` with these nodes pinned; or return the first of them that is gone."""
    pins: list[Any] = []

    def pin_then_work() -> T | Node:
        for node in nodes:
            pins.append(gate.admit(node, role))
            if pins[-1] is None or (node.is_invalid and not node.is_scope):
                return node
        return work()

    return always(pin_then_work, partial(release_all, pins))


def as_cleanup(handles: list[Any], work: Callable[[], object]) -> None:
    """Call `work` with the right to lease these handles though they are closed, if none is gone."""
    while_pinned([handle._node for handle in handles], CLEANUP, work)


def _destroy_latecomer(
    handle: Any, node: Node, owner: Node | None, needs: tuple[Node, ...]
) -> None:
    """The pins keep what the destructor may need, and make the closers of those wait for it."""

    def destroy(edges: list[Node]) -> None:
        kept = tuple(need for need in needs if need in edges)
        parent = owner if owner in edges else None
        always(partial(gate.link, node, handle, parent, kept, ()), turn_away_if_linked)

    def turn_away_if_linked() -> None:
        """Even after Ctrl-C: the node is closed already, so dropping its handle would not do it."""
        if hasattr(handle, "_node"):
            _turn_away(node)

    require_stack()
    gone = _with_edges([*needs] if owner is None else [owner, *needs], PIN, destroy)
    if gone is not None and node.destroy is not None:
        forever.append(node)
        if not is_cut_off():
            log(f"leaked {node.name!r}, as its destructor may need {gone.name!r}, which is gone")


def _with_edges(edges: list[Node], role: int, work: Callable[[list[Node]], T]) -> T | Node:
    """`while_pinned`, leaving out what is gone but is no loss, such as a scope."""
    while True:
        result = while_pinned(edges, role, partial(work, edges))
        if not (isinstance(result, Node) and all(node.freed_nothing() for node in above([result]))):
            return result
        edges = [node for node in edges if node is not result]


def _turn_away(node: Node) -> None:
    if process.halted and is_cut_off():  # nobody would wait for its destructor
        gate.abandon(node)
    # Wait for no other thread: it may be the closer, which is waiting for this one's pins.
    lock, dispatcher = node.lock, node.options.dispatcher
    has_lock = lock is None or has_a_place(stands_still, lock._places_if_full())
    close_logging_errors([node], wait=has_lock and (dispatcher is None or dispatcher.is_here()))


class Status:
    """A destructor together with the status that is its alone."""

    def __init__(self, kind: StatusFunctions, destroy: Callable[..., object]) -> None:
        self._kind, self._destroy = kind, destroy

    def create(self, edges: list[Node]) -> None:
        """If one of the edges is gone, so is the chance to link the node, and this does nothing."""
        self._status = _with_edges(edges, CLEANUP, lambda _: self._kind._create())

    def destroy(self, value: object) -> None:
        try:
            self._destroy(value, self._status)
            self._kind._check(self._status)
        finally:
            self.free(value)

    def free(self, _value: object) -> None:
        self._kind._destroy(self._status)


def close_dropped(node: Node) -> str | None:
    """Close the one reference whose handle has been collected. Returns the warning, if any."""
    if node.closed:  # perhaps by a first try that Ctrl-C cut short
        _let_children_go(node)
        return None
    resource, options = node.resource if node.is_share else node, node.options
    leaked = options.warn and resource.destroy is not None and not resource.skip
    if node.trace is not None and node.trace.on_drop(node, leaked):
        leaked = False
    destroy = node.destroy  # once, as its owner's close may destroy the node meanwhile
    if isinstance(destroy, DropAware):
        destroy.dropped()
    run_close([node], GRACEFUL if options.is_whole else ALONE, False, False, inf)
    _let_children_go(node)
    return f"unclosed handle {node.name!r}" if leaked else None


def _let_children_go(node: Node) -> None:
    """Only a scope keeps its children from being collected."""
    if node.is_scope:
        for child in node.children():
            child.handle = None
