"""Putting a new node into the graph, and closing it when its handle is dropped."""

import os
import sys
import warnings
import weakref
from dataclasses import replace
from types import FrameType
from typing import Any

from .._gate import Lease
from .atomic import always
from .close import close_logging_errors
from .collector import as_collector
from .fork import notice_fork
from .hooks import act_for
from .log import log
from .node import Fate, Node, is_cut_off
from .options import Status, StatusFunctions
from .state import forever, process
from .sweep import settle

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class _Ref(weakref.ref[Any]):
    __slots__ = ("node",)
    node: Node


def link(
    handle: Any,
    node: Node,
    owner: Any,
    status: StatusFunctions | None = None,
    source: Node | None = None,
) -> None:
    """Make `node` the record of `handle`, or raise if its owner or a need is closed.

    A share's resource may be closed. What counts is `source`, the reference it is made from.
    """
    if process.forks:
        notice_fork()
    handle._node = node
    if owner is None and not node.needs and status is None:
        _attach(handle, node, None)
        if process.exiting is not None and is_cut_off():
            _turn_away(node)
            raise SystemExit
        return

    # The pins keep the others from being destroyed, and make their closers wait for the verdict.
    others = [*node.needs] if owner is None else [node.owner, *node.needs]
    pins: list[Lease[Any]] = []

    def body() -> None:
        pins.extend(other.pin() for other in others)
        for other in others:
            if other.is_taken() or (other.is_invalid and not other.is_scope):
                raise _leak(node, other)
        if status is not None:
            private = Status(status, act_for(node, status._create))
            node.options = replace(node.options, status=private)
        _attach(handle, node, owner)
        closed = [
            other for other in (node.owner, *([source] if source else node.needs)) if other.closed
        ]
        if closed or is_cut_off():
            _turn_away(node)
            raise closed[0].refusal(f"cannot make {node.name!r}: ") if closed else SystemExit()

    def unpin() -> None:
        for pin in pins:
            pin.release()

    always(body, unpin)


def _attach(handle: Any, node: Node, owner: Any) -> None:
    if process.observer is not None:
        process.observer.made(node)
    (ref := _Ref(handle, _on_drop)).node = node
    node.ref = ref
    try:
        if node.owner.is_scope:
            owner._owned[node] = handle
        _hold(node)
    except BaseException:  # Ctrl-C: the caller will never see this handle
        _hold(node)
        _turn_away(node)
        raise


def _hold(node: Node) -> None:
    for need in node.needs:
        need.holds[node] = None
    node.owner.holds[node] = None  # last: from here on, a close can find the node


def _leak(node: Node, gone: Node) -> BaseException:
    node.close()
    node.fate = Fate.ABANDONED
    if node.destroy is not None:
        forever.append(node)
        if not is_cut_off():
            log(f"leaked {node.name!r}, as its destructor may need {gone.name!r}, which is gone")
    return gone.refusal(f"cannot make {node.name!r}: ")


def _turn_away(node: Node) -> None:
    """Destroy a node that was linked too late."""
    if process.halted and is_cut_off():  # nobody would wait for its destructor
        node.fate = Fate.ABANDONED
        forever.append(node)
    # Wait for no other thread: it may be the closer, which is waiting for this one's pins.
    lock, place = node.options.lock, node.options.place
    wait = (lock is None or lock._held_here()) and (place is None or place.is_here())
    close_logging_errors(node, wait)


def _on_drop(ref: _Ref, finalizing: Any = sys.is_finalizing) -> None:
    if not (finalizing() or ref.node.closed):
        as_collector(_close_dropped, ref.node)


def _close_dropped(node: Node) -> None:
    if process.forks:
        notice_fork()
    if node.closed or node not in node.owner.holds:
        return
    leaked = node.options.warn and node.resource.destroy is not None
    if process.observer is not None and process.observer.dropped(node):
        leaked = False
    node.close()
    settle([node])
    if leaked:
        warnings.warn(f"unclosed handle {node.name!r}", ResourceWarning, stacklevel=_user_level())


def _user_level() -> int:
    """The `stacklevel` at which the caller's warning points outside lifeguard."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    return level
