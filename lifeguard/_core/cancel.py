"""Interrupting the calls that a close has to wait for."""

import time
from functools import partial

from .background import spawn
from .hooks import act_for
from .log import log
from .node import Fate, Node, above, below
from .state import here, process

# A resource's hook is repeated, since the call it aims at may not have reached C yet. The pause
# doubles between these bounds, in seconds.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05

# The busy nodes of each canceller that has a thread, so that closing again starts no other.
repeating: dict[tuple[int, frozenset[Node]], object] = {}


def cancel_calls(node: Node) -> None:
    """Cancel each current lease."""
    if hooks := node.cancel():
        node._fire(hooks)


class Canceller:
    """Cancels the calls on some closed nodes, and repeats the hooks above them until they end."""

    def __init__(self, busy: list[Node]) -> None:
        for node in reversed(busy):
            cancel_calls(node)
        self._busy = busy
        self._hooked = [node for node in above(busy) if node.options.cancel is not None]
        self._complained: set[Node] = set()
        self._pause = _FIRST_PAUSE
        self._due = 0.0
        self.repeat()

    def repeat(self) -> float:
        """Call the hooks if that is due. Returns the seconds until it next is."""
        if self._hooked and time.monotonic() >= self._due:
            self._call_hooks()
            self._due = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return max(0.0, self._due - time.monotonic()) if self._hooked else float("inf")

    def repeat_in_background(self) -> None:
        key = process.pid, frozenset(self._busy)

        def chore() -> None:
            if repeating.setdefault(key, self) is self:
                try:
                    while self._hooked and not process.halted:
                        time.sleep(min(self.repeat(), _LONGEST_PAUSE))
                finally:
                    del repeating[key]

        if self._hooked and key not in repeating:
            spawn(chore)

    def _call_hooks(self) -> None:
        self._busy = [node for node in self._busy if node.busy]
        if not self._busy:
            self._hooked = []
        reached = set(above(node for node in self._busy if node.calls()))
        closed = [node for node in self._hooked if node.closed and node in reached]
        in_use = set(above(node for node in below(closed) if not node.closed))
        for node in closed:
            if node not in in_use and node is not here.acting_for:
                self._call_hook(node)

    def _call_hook(self, node: Node) -> None:
        with node.pin():
            hook = node.options.cancel
            if node.is_taken() or hook is None or node.fate is Fate.DETACHED:
                return
            try:
                act_for(node, partial(hook, node.value), cancelling=True)
            except Exception as error:
                if node not in self._complained:
                    self._complained.add(node)
                    log(f"the cancel hook of {node.name!r} failed", error)
