"""Resources that a view still keeps when the exit is over.

The view has to stay valid, since a finalizer may use its array at any point of Python's teardown.
By then module globals may be gone, so neither the core nor a destructor in Python can run. A
destructor in C can. Each such call is wrapped in an object that makes it when it is freed, and that
refers to those of the nodes above. Reference counts then give the order:

    the last array ──▶ the view's handle ──▶ free(resource) ──▶ free(its owner) ──▶ ...

The first link is held by the view's node, out of the collector's reach, and the C gate drops it
when the handle's memory is freed. The twin cannot tell when that is, so there every destructor is
named.

Python does not free every global, so a last object in `sys` names the calls that were never made. A
process that ends with no teardown drops the first links itself, unless another thread could still
be using an array.
"""

import gc
import os
import sys
import threading
from collections.abc import Callable
from types import BuiltinFunctionType, MethodDescriptorType

from .._gate import ACCELERATED, gate
from .._gate.terms import ABANDONED
from .._platform.stdlib import CtypesFunction
from .._platform.threads import OwnThread
from . import cffi_objects
from .callback import keeps_a_callback
from .guards import unguarded
from .node import Node, above, by_age
from .options import OFF_LOOP
from .wait import UntilEach

_IN_C = (CtypesFunction, BuiltinFunctionType, MethodDescriptorType)
_LAST_WORD = "lifeguard_last_word"  # `sys` is the last module but one that Python clears


class _Link:
    def __init__(self, node: Node, call: Callable[[], object] | None, due: dict[int, str]) -> None:
        self.call, self.serial, self.due = call, node.serial, due
        self.above: list[_Link] = []
        if call is not None:
            due[node.serial] = repr(node.name)

    def __del__(self) -> None:
        if self.call is not None:
            del self.due[self.serial]
            self.call()


class _LastWord:
    """Names what the links have not destroyed. It uses no global, as none is left by then."""

    def __init__(self, views: list[Node]) -> None:
        self.views, self.due = views, dict[int, str]()
        self._write, self._error = os.write, OSError

    def __del__(self) -> None:
        if self.due:
            names = ", ".join([*self.due.values()][::-1])
            text = f"lifeguard: kept by a view at exit, so not destroyed: {names}\n"
            try:
                self._write(2, text.encode(errors="replace"))
            except self._error:
                return


def let_views_go(timeout: float) -> None:
    """Free the views that are garbage, and give a daemon thread a moment to finish with its own."""
    views = [node for node in gate.nodes() if node.is_view]
    if not views:
        return
    gc.collect()
    if _has_company():
        UntilEach(views, lambda view: not view.closed, timeout).block()


def _has_company() -> bool:
    """Whether the user's code may be running on another thread."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    is_users = any(not isinstance(thread, OwnThread) for thread in others)
    return is_users or any(node.busy for node in gate.nodes())


def stand_in_for_teardown() -> None:
    last_word = vars(sys).pop(_LAST_WORD, None)
    if last_word is not None and not _has_company():
        for view in last_word.views:
            view.handle = None


def leave_to_views(nodes: list[Node]) -> list[Node]:
    """Call this before these closed nodes are abandoned. Returns those whose destructor is lost.

    That leaves out what is lost for another reason too, which has been named or was asked for.
    """
    views = [node for node in nodes if node.is_view and not node.closed]
    if not views:
        return []
    kept = set(above(views))
    others = [node for node in nodes if node not in kept or node.skip == ABANDONED]
    kept.difference_update(above(others))
    pending = [node for node in nodes if node in kept and node.destroy and not node.is_library]
    calls = {node: _call_in_c(node) for node in pending}
    lost = set(above(node for node in pending if calls[node] is None))
    last_word = _LastWord(views)
    setattr(sys, _LAST_WORD, last_word)
    left = sorted(kept - lost, key=by_age)
    links = {node: _Link(node, calls.get(node), last_word.due) for node in left}
    for node, link in links.items():
        link.above += [links[other] for other in node.edges() if other in links]
        if node.is_view:
            node.handle = link
    return [node for node in reversed(pending) if node in lost]


def _call_in_c(node: Node) -> Callable[[], object] | None:
    """The destructor's call, if it needs neither Python code nor a thread or a lock of its own."""
    is_locked = node.lock is not None and node.lock._holders()
    if (
        not ACCELERATED
        or is_locked
        or node.options.dispatcher not in (None, OFF_LOOP)
        or keeps_a_callback(node)
    ):
        return None
    call = unguarded(node.destroy, node.value)
    is_c = isinstance(call.func, _IN_C) or cffi_objects.is_data(call.func)
    return call if is_c else None
