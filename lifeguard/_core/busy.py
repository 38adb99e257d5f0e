"""Saying who holds a lease, and where they are."""

import gc
import operator
import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from .atomic import always
from .node import Node, claims

_FRAMES = 4


def current_frames() -> dict[int, FrameType]:
    """`sys._current_frames()`, made safe on CPython 3.11.

    There it can start a collector pass while it holds the lock on the list of threads, and the
    process freezes if a thread starts or ends during that pass.
    """
    if sys.version_info >= (3, 12):
        return sys._current_frames()
    results: list[Any] = []
    # One call into C, so that no other thread can turn the collector back on in between.
    steps = map(operator.call, [gc.isenabled, gc.disable, sys._current_frames])
    always(lambda: results.extend(steps), lambda: gc.enable() if results[:1] == [True] else None)
    frames: dict[int, FrameType] = results.pop()
    return frames


def describe_holders(nodes: Iterable[Node]) -> str:
    """An entry for each lease and running destructor, with the innermost frames of its thread."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = current_frames()

    def thread(ident: int | None) -> str:
        if ident is None:
            return "queued work that has not started"
        if ident not in frames:
            return "a thread that has ended"
        stack = "".join(traceback.format_stack(frames[ident], _FRAMES)).rstrip()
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
