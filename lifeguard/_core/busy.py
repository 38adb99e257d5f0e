"""Saying who holds a lease, and where they are."""

import threading
from collections.abc import Iterable

from .node import Node, claims
from .stacks import current_frames, format_stack

_FRAMES = 4


def describe_holders(nodes: Iterable[Node]) -> str:
    """An entry for each lease and running destructor, with the innermost frames of its thread."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = current_frames()

    def thread(ident: int | None) -> str:
        if ident is None:
            return "queued work that has not started"
        if ident not in frames:
            return "a thread that has ended"
        stack = format_stack(frames[ident], _FRAMES)
        return f"thread {names.get(ident, ident)!r}, now at\n  " + stack.replace("\n", "\n  ")

    entries = []
    try:
        for node in nodes:
            for ident, task, _, _, _ in node.holders():
                get_name = getattr(task, "get_name", None)
                task_name = f"task {get_name()!r} on " if get_name else ""
                entries.append(f"{node.name!r} is leased by {task_name}{thread(ident)}")
            if claim := claims.get(node):
                entries.append(f"{node.name!r} is being destroyed by {thread(claim[0].ident)}")
            elif node.options.lock is not None and not (node.busy or node.holds):
                for ticket in node.options.lock._granted()[:1]:
                    holder = thread(ticket.thread.ident)
                    entries.append(f"the lock of {node.name!r} is held by {holder}")
    finally:
        frames.clear()  # it includes this frame
    return "".join(f"\n  {entry}" for entry in entries)
