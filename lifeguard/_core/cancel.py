"""Cancelling calls, and running the hooks that interrupt them."""

from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic
from typing import Any, TypeVar

from .._gate import gate
from .._gate.terms import DETACHED, HOOK, Hook
from .._platform.interrupts import always, require_stack
from .._platform.stdlib import sleep
from .._platform.threads import spawn
from .._platform.waiter import Waiter
from .collector import in_collector
from .context import run_apart
from .log import log
from .node import Node, above, below, owned
from .process import in_forked_child, process
from .waiting import Wait, describe, stands_still

T = TypeVar("T")

# A resource's hook is repeated, since the call it aims at may not have reached C yet. The pause
# doubles between these bounds, in seconds.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05

# The busy nodes of each canceller that has a thread, so that closing again starts no other.
_repeating: dict[frozenset[Node], object] = {}
in_forked_child(_repeating.clear)


def without_rights(function: Callable[[], T]) -> T:
    """From within a hook, call code that must not lease what is closed."""
    with gate.admit(None, HOOK):  # type: ignore[union-attr]
        return function()


def cancel_calls(node: Node, lease: Any = None) -> None:
    """Cancel a node's calls: all of them, or those that `lease` stands for."""
    require_stack()
    # A hook that cancels again leaves the rest to its caller, or they would all nest.
    again = not _is_in_hook(node)
    hooks: list[Hook] = []

    def run_hooks() -> None:
        while hooks:
            run_apart(partial(_run_hook, node, hooks[-1]))
            hooks.pop()

    try:
        hooks += gate.cancel(node, lease, again)
        run_hooks()
    except BaseException:  # Ctrl-C, or SystemExit from one hook, stops no other
        hooks += gate.cancel(node, lease, again)
        run_hooks()
        raise


def cancel_lease(lease: Any) -> None:
    """A slot's lease stands for a request, so it reaches its holder's calls on the version."""
    if (node := lease._node) is None or not lease._held:
        return
    cancel_calls(node, lease)
    if lease._is_slots:
        for part in owned([node, node.resource]):
            if part is not node and part.busy:
                cancel_calls(part, lease)


def _is_in_hook(node: Node) -> bool:
    return any(
        acted_for is node and role == HOOK and stands_still(holder)
        for acted_for, role, holder in gate.acting()
    )


def _run_hook(node: Node, hook: Hook) -> None:
    def run() -> None:
        if hook.setdefault("taken", taken := (pin, process.pid)) is taken:
            try:
                hook["function"]()
            except Exception as error:
                log(f"on_cancel of a lease on {node.name!r} failed", error)

    if "taken" not in hook and (pin := gate.admit(node, HOOK)) is not None:
        always(run, pin.release)


def disarm(hook: Hook, may_wait: bool) -> None:
    """Make sure that a call's hook does not start, and wait if someone else is in it."""
    if (taken := hook.setdefault("taken", None)) is None or not may_wait:
        return
    pin, pid = taken
    if pin._held and pid == process.pid and not (stands_still(pin._holder) or in_collector()):
        node = pin._node
        wait, waiter = Wait(f"a release of {node.name!r}", partial(describe, [node])), Waiter()
        while pin._held:
            wait.sleep(waiter, pin, lambda: pin._held, inf)


class Canceller:
    """Cancels the calls on some closed nodes, and repeats the hooks above them until they end."""

    def __init__(self, busy: list[Node]) -> None:
        self._busy = list(busy)
        for node in reversed(self._busy):
            cancel_calls(node)
        self._hooked = [node for node in above(self._busy) if node.options.cancel is not None]
        self._complained: set[Node] = set()
        self._pause = _FIRST_PAUSE
        self._due = 0.0
        self.repeat()

    def repeat(self) -> float:
        """Call the hooks if that is due. Returns the seconds until it next is."""
        if self._hooked and monotonic() >= self._due:
            run_apart(self._call_hooks)
            self._due = monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return max(0.0, self._due - monotonic()) if self._hooked else inf

    def repeat_in_background(self) -> None:
        key = frozenset(self._busy)

        def keep_repeating() -> None:
            if _repeating.setdefault(key, self) is self:
                try:
                    while self._hooked and not process.halted:
                        sleep(min(self.repeat(), _LONGEST_PAUSE))
                finally:
                    del _repeating[key]

        if self._hooked and key not in _repeating:
            spawn(keep_repeating)

    def _call_hooks(self) -> None:
        self._busy = [node for node in self._busy if node.busy]
        if not self._busy:
            self._hooked = []
        reached = set(above(node for node in self._busy if node.calls()))
        closed = [node for node in self._hooked if node.closed and node in reached]
        in_use = set(above(node for node in below(closed) if not node.closed))
        for node in closed:
            if not (node in in_use or _is_in_hook(node)) and (pin := gate.admit(node, HOOK)):
                always(partial(self._call_hook, node), pin.release)

    def _call_hook(self, node: Node) -> None:
        hook = node.options.cancel
        try:
            if hook is not None and node.skip != DETACHED and not node.is_invalid:
                hook(node.value)
        except Exception as error:
            if node not in self._complained:
                self._complained.add(node)
                log(f"the cancel hook of {node.name!r} failed", error)
