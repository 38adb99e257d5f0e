"""Who is in the way of a wait: whether it is the caller, and how to say so."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from .._gate import gate
from .._gate.holder import Holder
from .._gate.terms import CLEANUP, DESTROYING, Hold
from .._platform.loops import gevent_hub
from .._platform.stacks import current_frames, format_stack
from .node import Node

_FRAMES = 4

# Whether a lease cannot end while the caller waits, given its holder and whether it is bound to it.
IsMine: TypeAlias = Callable[[Holder, bool], bool]


def stands_still(holder: Holder, _is_bound: bool = True) -> bool:
    """The IsMine of a caller that blocks. gevent's hub blocks every greenlet of its thread."""
    me = gate.current_holder()
    is_hub = me.greenlet is not None and me.greenlet() is gevent_hub()
    return holder.thread == me.thread and (holder.greenlet is me.greenlet or is_hub)


def this_task() -> IsMine:
    """The IsMine of a caller that awaits. A `with` block around the whole loop is its own too."""
    me = gate.current_holder()

    def is_mine(holder: Holder, is_bound: bool) -> bool:
        if holder.task is None:
            return is_bound and holder.shares_stack_with(me)
        return holder.task is me.task

    return is_mine


def includes(is_mine: IsMine, holds: Iterable[Hold]) -> bool:
    return any(holder is not None and is_mine(holder, is_bound) for holder, is_bound in holds)


def has_a_place(is_mine: IsMine, places: list[list[Hold]]) -> bool:
    """Given the places of a full lock, whether the caller is among those who must make room."""
    return any(includes(is_mine, place) for place in places)


def is_in_the_way(is_mine: IsMine, node: Node) -> bool:
    """Whether the caller would be waiting for itself, if it waited for a closed node."""
    _, leases, places = gate.obstacle(node)
    return includes(is_mine, leases) or has_a_place(is_mine, places)


def bound(holds: Iterable[Hold]) -> list[Holder]:
    """The holders without whom these leases cannot end."""
    return [holder for holder, is_bound in holds if is_bound and holder is not None]


def places_needed(node: Node) -> list[list[list[Holder]]]:
    """What a node's destructor has to get besides the node, where that is full just now.

    It needs a thread of its pool and a place in its lock. Each is a list of places with their
    holders, and any one place will do.
    """
    dispatcher, lock = node.options.dispatcher, node.lock
    threads = [] if dispatcher is None else [[holder] for holder in dispatcher.occupants()]
    places = [] if lock is None else [bound(place) for place in lock._places_if_full()]
    return [each for each in (threads, places) if each]


def describe(nodes: Iterable[Node], lock: Any = None) -> str:
    """A line for each lease, destructor and lock in the way, with where its holder is."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = current_frames()

    def who(holder: Holder | None) -> str:
        if holder is None:
            return "queued work that has not started"
        if holder.ident not in frames:
            return "a thread that has ended"
        text, frame = f"thread {names.get(holder.ident, holder.ident)!r}", frames[holder.ident]
        if greenlet := holder.greenlet and holder.greenlet():
            text, frame = f"a greenlet on {text}", greenlet.gr_frame or frame
        if name := holder.task_name:
            text = f"task {name!r} on {text}"
        return f"{text}, now at\n  " + format_stack(frame, _FRAMES).replace("\n", "\n  ")

    try:
        return "".join(f"\n  {line}" for line in _obstacles(nodes, lock, who))
    finally:
        frames.clear()  # it includes this frame


def _obstacles(nodes: Iterable[Node], lock: Any, who: Callable[[Holder | None], str]) -> list[str]:
    lines = []
    locks = {} if lock is None else {lock: "the lock"}
    for node in nodes:
        leases = node.leases()
        for holder, role, _ in leases:
            is_destructor = role == CLEANUP and node.state == DESTROYING
            verb = "being destroyed" if is_destructor else "leased"
            lines.append(f"{node.name!r} is {verb} by {who(holder)}")
        if leases or node.has_dependants:
            continue
        if node.lock is not None:
            locks.setdefault(node.lock, f"the lock of {node.name!r}")
        dispatcher = node.options.dispatcher  # once, as the node may be destroyed meanwhile
        if dispatcher is not None:
            for one in dispatcher.occupants():
                lines.append(f"the pool that is to destroy {node.name!r} has a task on {who(one)}")
    for each, name in locks.items():
        lines += [f"{name} is held by {who(one)}" for one in dict.fromkeys(each._holders())]
    return lines
