"""Finding waits that can never end.

Each wait is listed for as long as it sleeps, and can say who is in its way. A holder is stuck if it
is asleep in a wait that is stuck, and a wait is stuck if it needs a stuck holder to move. Before a
wait sleeps, it follows those links. If they lead back to it, one wait on that cycle has to fail.

Of two waits that close a cycle at the same moment, at least one finds it:

    each   lists itself, then looks for the other

The links are read one by one while other threads run, so they may show a cycle that never was:

    A   reads that B has the lease which it is waiting for
    B   releases that lease, and goes to sleep waiting for one of A's
    A   finds B asleep

So a cycle counts only if it is found a second time, among the same sleeps, and those are all still
listed afterwards. Then none of their holders moved while the links were being read.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, Protocol, TypeAlias

from .._gate.holder import Holder
from .._platform.stdlib import in_forked_child


class Blockers(NamedTuple):
    """A wait can end once parts that weigh `needed` in all have come free.

    A part, such as a place in a lock, comes free only if each of its holders moves.
    """

    parts: Iterable[tuple[Any, Iterable[Holder]]]  # each with its weight
    needed: Any = 1


class Sleeper(Protocol):
    may_fail: bool
    serial: int

    def blockers(self) -> Blockers | None: ...

    def rank(self) -> tuple[bool, float]:
        """Of the waits on a cycle, the one with the highest rank fails."""

    def wake(self) -> object: ...


class Sleep:
    """One sleep of a wait. A blocking one stalls a whole stack, and an async one only its task."""

    __slots__ = ("_holder", "_key", "wait")

    def __init__(self, wait: Sleeper, holder: Holder, is_async: bool) -> None:
        self.wait, self._holder = wait, holder  # the holder keeps the ids in the key from reuse
        self._key = _task_key(holder) if is_async else holder.stack

    def begin(self) -> None:
        _sleeps[self._key] = self

    def end(self) -> None:
        _sleeps.pop(self._key, None)

    def is_listed(self) -> bool:
        return _sleeps.get(self._key) is self


_sleeps: dict[Hashable, Sleep] = {}
in_forked_child(_sleeps.clear)

_Parts: TypeAlias = list[tuple[Any, set[Sleep]]]


def _task_key(holder: Holder) -> Hashable:
    return "task", id(holder.task)


def waits_of(holders: Iterable[Holder]) -> list[Sleeper]:
    """The waits in which these holders are asleep. One that is taking a look is left out."""
    return [sleep.wait for sleep in _asleep(holders, lambda _: True)]


def find_victim(sleep: Sleep) -> Sleeper | None:
    """If this sleep is on a cycle, the wait that has to fail."""
    if sleep.wait.blockers() is None:
        return None
    cycle = _cycle(sleep, lambda _: True)
    if cycle:
        cycle = _cycle(sleep, cycle.__contains__)
    if not (cycle and all(each.is_listed() for each in cycle)):
        return None
    candidates = [each.wait for each in cycle if each.wait.may_fail]
    # Every searcher must choose the same, even of two waits that began on one tick of the clock.
    return max(candidates, key=lambda wait: (wait.rank(), wait.serial), default=None)


def _cycle(first: Sleep, counts: Callable[[Sleep], bool]) -> set[Sleep]:
    """The stuck sleeps that `first` waits for, and that in turn wait for it."""
    graph: dict[Sleep, tuple[_Parts, Any]] = {}
    queue = [first]
    for sleep in queue:
        blockers = None if sleep in graph else sleep.wait.blockers()
        parts = None if blockers is None else _parts_unless_enough_move(blockers, counts)
        if blockers is not None and parts is not None:
            graph[sleep] = parts, blockers.needed
            queue += {other for _, others in parts for other in others}
    if first not in queue[1:]:
        return set()

    # Strike out each wait that can end though none of the others does, until no more can be.
    stuck = set(graph)
    while free := {sleep for sleep in stuck if _can_end(*graph[sleep], stuck)}:
        stuck -= free

    links = {sleep: stuck & set().union(*(of for _, of in graph[sleep][0])) for sleep in stuck}
    ahead = _reach(first, lambda sleep: links.get(sleep, ()))
    behind = _reach(first, lambda sleep: [other for other in ahead if sleep in links[other]])
    return ahead & behind


def _parts_unless_enough_move(blockers: Blockers, counts: Callable[[Sleep], bool]) -> _Parts | None:
    """None as soon as the holders who are awake will do, as one does in a Limit of thousands."""
    parts, coming = [], 0
    for weight, holders in blockers.parts:
        sleeps = _asleep(holders, counts)
        parts.append((weight, sleeps))
        if not sleeps:
            coming += weight
        if coming >= blockers.needed:
            return None
    return parts


def _asleep(holders: Iterable[Holder], counts: Callable[[Sleep], bool]) -> set[Sleep]:
    found = set()
    for holder in holders:
        for key in [holder.stack] if holder.task is None else [holder.stack, _task_key(holder)]:
            sleep = _sleeps.get(key)
            if sleep is not None and counts(sleep):
                found.add(sleep)
    return found


def _can_end(parts: _Parts, needed: Any, stuck: set[Sleep]) -> bool:
    return bool(sum(weight for weight, sleeps in parts if stuck.isdisjoint(sleeps)) >= needed)


def _reach(start: Sleep, step: Callable[[Sleep], Iterable[Sleep]]) -> set[Sleep]:
    """What one or more steps lead to. That includes the start only if it is on a cycle."""
    reached: set[Sleep] = set()
    queue = [start]
    for sleep in queue:
        fresh = set(step(sleep)) - reached
        reached |= fresh
        queue += fresh
    return reached
