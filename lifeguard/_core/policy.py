"""What the gate calls when a case is not the plain one. `_gate/terms.py` says when."""

import sys
from functools import partial
from typing import Any, NoReturn

from .._errors import ClosedError
from .._gate import gate
from .._gate.terms import CALL, PIN, Wake
from .._platform.stdlib import main_thread_ident
from .arguments import check_function
from .callback import error_to_raise
from .cancel import cancel_lease, disarm
from .collector import as_collector
from .context import current_request
from .failures import failed
from .link import close_dropped
from .lock import wait_in_line
from .node import Node, above, acting, is_cut_off, release_all, silent_end
from .options import PLAIN
from .process import process
from .results import check_result
from .sweep import wake_aside

__all__ = ["PLAIN", "as_collector", "check_result", "disarm", "error_to_raise", "failed"]

MAIN_THREAD = main_thread_ident()

aside = wake_aside
cancel = cancel_lease
canceller = current_request
check_hook = partial(check_function, "on_cancel")
dropped = partial(as_collector, close_dropped)


def refused(handle: Any, handoff: bool) -> Any:
    if handoff:  # queued work would outlive the destructor or hook that queued it
        raise handle._node.refusal()
    return _lease_for_cleanup(handle._node, handle._node.lock)


def _lease_for_cleanup(node: Node, lock: object) -> Any:
    """A destructor or hook may lease what its node depends on, and any library that is mapped."""
    actors = [actor for actor, _ in acting()]
    pin = None
    if actors and not node.is_invalid and (node.is_library or node in above(actors)):
        pin = _admit(node, PIN, lock, None) or node.lease_remains()
    if pin is None:
        raise node.refusal()
    return pin


def lease_without_lock(handle: Any) -> Any:
    return _admit(handle._node, CALL, None, handle) or _lease_for_cleanup(handle._node, None)


def _admit(node: Node, role: int, lock: object, handle: object) -> Any:
    leases: list[Any] = []
    try:
        leases.append(gate.admit(node, role, lock, handle))
        return leases[0] and admitted(leases[0], None)
    except BaseException:
        release_all(leases)
        raise


def admitted(lease: Any, on_cancel: Wake | None) -> Any:
    node = lease._node
    if lease._in_line:
        wait_in_line(lease)
    if not lease._held:  # a close turned it away
        return _lease_for_cleanup(node, node.lock)
    if node.tracked and lease._holder is not None:
        _tell_of_use(node)
    if lease._role == CALL:
        if (observer := process.observer) is not None:
            lease._set_note(observer.leased(node))
        if on_cancel is not None and (request := current_request.get()) is not None:
            request._cover(lease)
    return lease


def entered(lease: Any) -> None:
    if lease._in_line:
        wait_in_line(lease)
    if (node := lease._node) is not None and node.tracked:
        _tell_of_use(node)


def _tell_of_use(node: Node) -> None:
    if (on_use := node.options.on_use) is not None:
        on_use()


def entered_twice(node: Node) -> NoReturn:
    raise RuntimeError(
        f"this lease on {node.name!r} has been entered already, and the end of either block would "
        "release it for both; take another with branch()"
    )


def lapsed(node: Node) -> NoReturn:
    if node.is_invalid or is_cut_off():
        raise node.refusal()
    raise ClosedError(f"this lease on {node.name!r} has been released")


def cut_off() -> None:
    if is_cut_off():
        raise silent_end()


gate.set_policy(sys.modules[__name__])
