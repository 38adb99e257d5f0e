"""Destructors that cannot run on the thread that has come to them.

One that belongs on another thread, or whose lock is held while nobody is waiting for it, is given
to an *errand*: one job on a dispatcher's thread, which waits for the lock if there is one. All the
destructors behind one lock share an errand, so they need one thread and one turn between them.

A node may be added just as its errand is ending:

    send      adds the node, then starts a new errand unless this one is still open
    errand    stops being open, then takes the nodes

So each node is taken by one errand or by both, and only one can claim it.
"""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from .._gate import gate
from .._gate.terms import DONE, PIN
from .._platform.interrupts import always
from .._platform.stdlib import in_forked_child
from .collector import as_collector
from .failures import PostedFailures
from .node import Node
from .options import Dispatcher
from .wait import Wait

_FIRST_PATIENCE = 0.05  # seconds for which a pool's worker waits for a lock while it has tasks

# The errands that are open, so that closing again, or dropping more handles, starts no other.
_errands: dict[Hashable, Errand] = {}
in_forked_child(_errands.clear)


def send(node: Node, dispatcher: Dispatcher, lock: Any) -> Errand | None:
    """Leave a node to a dispatcher's thread. None if it has no thread to give."""
    key = node if lock is None else (lock, dispatcher)
    errand = _errands.get(key)
    if errand is not None:
        errand.nodes[node] = None
        if errand.is_open:
            return errand
    errand = Errand(key, node, dispatcher, lock)
    if not dispatcher.post(errand.run):
        return None
    # Listed only now, so that a signal handler that came in between would have posted its own.
    _errands[key] = errand
    if not errand.is_open:
        _errands.pop(key, None)
    return errand


class Errand:
    def __init__(self, key: Hashable, node: Node, dispatcher: Dispatcher, lock: Any) -> None:
        self.nodes = {node: None}  # those that it has yet to try
        self.is_open = True
        self.dispatcher = dispatcher
        self.patience = _FIRST_PATIENCE
        self._key, self._lock = key, lock

    def has(self, node: Node) -> bool:
        return node in self.nodes and node.state != DONE

    def run(self) -> None:
        if self._lock is None:
            self._destroy_all()
            return
        turn: Any = gate.admit(None, PIN, self._lock)
        always(partial(self._run_in_turn, turn), turn.release)

    def _run_in_turn(self, turn: Any) -> None:
        _Turn(self, turn).block()
        if not turn._in_line:
            # As the collector, so that the sweeps which this wakes go on after the lock is free.
            as_collector(lambda _: always(self._destroy_all, turn.release), None)
        elif self.is_needed():
            self.patience *= 2
            self.dispatcher.post(self.run)
        else:  # closes have destroyed them all, and any that has come since is sent again
            self._destroy_all(take_lock=True)

    def is_needed(self) -> bool:
        return any(node.state != DONE for node in self.nodes.copy())

    def _destroy_all(self, take_lock: bool = False) -> None:
        self.is_open = False
        _errands.pop(self._key, None)
        for node in self.nodes.copy():
            is_done = gate.destroy(node, PostedFailures(), take_lock)
            with suppress(KeyError):
                del self.nodes[node]
            if not is_done:  # something else is in its way now, which its sweep has to see to
                gate.notify(node)


class _Turn(Wait):
    """An errand's wait for its lock. On a pool it gives way to tasks, which the lock's holder may
    be waiting for, but each time after twice as long, so that it cannot starve.
    """

    def __init__(self, errand: Errand, turn: Any) -> None:
        super().__init__(inf)
        self._errand, self._turn = errand, turn

    def is_over(self) -> bool:
        self.watch(self._turn)
        errand = self._errand
        gives_way = errand.dispatcher.has_queue() and monotonic() >= self.began + errand.patience
        return not self._turn._in_line or gives_way or not errand.is_needed()
