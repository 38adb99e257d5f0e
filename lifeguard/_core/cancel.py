"""Cancelling calls, and running the hooks that interrupt them.

A call's `on_cancel` must not run after its release has returned, or it could hit the next call. The
canceller and the release each try to set the hook's key "taken", and only the first succeeds:

    canceller   pins the node, sets "taken" to that pin, runs the hook, releases the pin
    release     sets "taken" to None; if a pin was there first, waits until it is released

A hook that raises stops no other. An Exception is logged. Anything else, such as SystemExit, is
raised once all have run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from .._gate import gate
from .._gate.terms import ABANDONED, DETACHED, HOOK, Hook
from .._platform.interrupts import always, require_stack, whole, work_off
from .._platform.stdlib import in_forked_child
from .collector import in_collector
from .context import run_apart
from .deadlock import Blockers
from .holders import describe, stands_still
from .log import log
from .node import Node, above, below, owned, release_all
from .process import process
from .repeater import Repeater
from .wait import Wait

T = TypeVar("T")


def without_rights(function: Callable[[], T]) -> T:
    """From within a hook, call code that must not lease what is closed."""
    with gate.admit(None, HOOK):  # type: ignore[union-attr]
        return function()


def as_hook(lease: Any, function: Callable[[], object]) -> None:
    """Call `function` with the rights of this lease's `on_cancel`, unless the lease has ended."""
    if lease._held:
        _under_pin(lease._node, lambda _: function())


def _under_pin(node: Node, function: Callable[[Any], object]) -> None:
    pins: list[Any] = []

    def pin_and_call() -> None:
        pins.append(gate.admit(node, HOOK))
        if pins[0] is not None:
            run_apart(partial(function, pins[0]))

    always(pin_and_call, partial(release_all, pins))


# The hooks of calls


def cancel_calls(node: Node, lease: Any = None) -> None:
    """Cancel a node's calls: all of them, or those that `lease` stands for."""
    require_stack()
    # A hook that cancels again leaves the rest to its caller, or they would all nest.
    again = not _is_in_hook(node)
    whole(lambda: work_off(gate.cancel(node, lease, again), partial(_run_hook, node)))


def cancel_each(nodes: list[Node], lease: Any = None) -> None:
    """The same for several nodes, last first."""
    work_off(nodes[:], lambda node: cancel_calls(node, lease))


def cancel_lease(lease: Any) -> None:
    """A leader stands for a request, so it reaches its holder's calls on what its node owns."""
    node = lease._node
    if node is None or not lease._held:
        return
    parts = owned([node, node.resource]) if lease._is_leader else []
    cancel_each([*(part for part in parts if part is not node and part.busy), node], lease)


def _is_in_hook(node: Node) -> bool:
    return any(
        acted_for is node and role == HOOK and stands_still(holder)
        for acted_for, role, holder in gate.acting()
    )


def _run_hook(node: Node, hook: Hook) -> None:
    def run(pin: Any) -> None:
        mine = pin, process.pid
        if hook.setdefault("taken", mine) is mine:
            try:
                hook["function"]()
            except Exception as error:
                log(f"on_cancel of a lease on {node.name!r} failed", error)

    if "taken" not in hook:
        _under_pin(node, run)


def disarm(hook: Hook, may_wait: bool) -> None:
    """Make sure that a call's hook does not start, and wait if someone else is in it."""
    taken = hook.setdefault("taken", None)
    if taken is None or not may_wait:
        return
    pin, pid = taken
    if pin._held and pid == process.pid and not (stands_still(pin._holder) or in_collector()):
        _HookEnding(pin).block()


class _HookEnding(Wait):
    may_fail = False

    def __init__(self, pin: Any) -> None:
        super().__init__()
        self._pin = pin

    def is_over(self) -> bool:
        self.watch(self._pin)
        return not self._pin._held

    def subject(self) -> str:
        return f"a release of {self._pin._node.name!r}"

    def explain(self) -> str:
        return describe([self._pin._node])

    def blockers(self) -> Blockers | None:
        return Blockers([(1, [self._pin._holder])]) if self._pin._held else None


# The hooks of resources


def cancel_closed(busy: list[Node]) -> None:
    """Cancel the calls on closed nodes, and repeat the hooks above them until the calls end."""
    for node in busy:
        node.promised = False
    hooks = _ResourceHooks(busy)
    always(partial(cancel_each, busy), hooks.start_once)


class _ResourceHooks(Repeater):
    def __init__(self, busy: list[Node]) -> None:
        self._busy, self._key = busy[:], frozenset(busy)
        self._hooked = [node for node in above(busy) if node.options.cancel is not None]
        self._complained: set[Node] = set()
        self._has_started = False

    def start_once(self) -> None:
        if self._hooked and not self._has_started:
            _repeaters[self._key] = self  # a close that is retried takes over from the earlier one
            self.start()
            self._has_started = True

    def is_wanted(self) -> bool:
        if _repeaters.get(self._key, self) is not self:
            return False
        # Once the exit has given a call up, its library must be left alone.
        self._busy = [
            node
            for node in self._busy
            if node.busy and not (process.halted and node.skip == ABANDONED)
        ]
        if not self._busy:
            _repeaters.pop(self._key, None)
        return bool(self._busy)

    def attempt(self) -> None:
        """A hook hits every call on its resource, so it waits until no open handle can make one."""
        reached = set(above(node for node in self._busy if node.calls()))
        closed = [node for node in self._hooked if node.closed and node in reached]
        in_use = set(above(node for node in below(closed) if not node.closed))
        due = [node for node in reversed(closed) if not (node in in_use or _is_in_hook(node))]
        work_off(due, lambda node: _under_pin(node, lambda _: self._call_hook(node)))

    def _call_hook(self, node: Node) -> None:
        hook = node.options.cancel
        try:
            if hook is not None and node.skip != DETACHED and not node.is_invalid:
                hook(node.value)
        except Exception as error:
            if node not in self._complained:
                self._complained.add(node)
                log(f"the cancel hook of {node.name!r} failed", error)


_repeaters: dict[frozenset[Node], _ResourceHooks] = {}
in_forked_child(_repeaters.clear)
