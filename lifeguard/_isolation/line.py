"""The calls that are waiting for a worker, in order of arrival.

A `Limit` will not do. A worker comes free only once it has been settled or restarted, which is
after its call's lease has ended, and a task's call must go on even while its event loop is blocked.

A call takes a free worker by itself only if nobody is waiting. Otherwise a keeper hands it one. A
worker may come free just as a call joins:

    call     joins the line, then nudges the keeper of each worker that is free
    user     frees the worker, then nudges its keeper if anyone is in the line
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol

from .._core.wait import Crowd


class Waiting(Protocol):
    """What the line and a keeper need of a call."""

    is_over: bool
    has_been_sent: bool

    @property
    def subject(self) -> str: ...

    def take_turn(self, keeper: Any) -> None:
        """It is now the user of this keeper's worker."""

    def turn_away(self, refusal: Callable[[], BaseException]) -> None: ...


class Line(Crowd):
    def __init__(self) -> None:
        self.keepers: list[Any] = []
        self.waiting: OrderedDict[Waiting, None] = OrderedDict()
        self.refusal: Callable[[], BaseException] | None = None  # once it has closed

    def take_free_worker(self, call: Waiting) -> Any:
        """Its keeper, or None."""
        if not self.waiting and self.refusal is None:
            for keeper in self.keepers:
                if keeper.death is None and keeper.user.setdefault(None, call) is call:
                    return keeper
        return None

    def has_free_worker(self) -> bool:
        return not (self.waiting or all(keeper.user for keeper in self.keepers))

    def join(self, call: Waiting) -> None:
        self.waiting[call] = None
        if self.refusal is not None:
            self.turn_all_away(self.refusal)
        for keeper in self.keepers:
            if not keeper.user:
                keeper.nudge()

    def leave(self, call: Waiting) -> None:
        """Once a call is over. A keeper that hands it a worker after this will see that it is."""
        self.waiting.pop(call, None)
        for keeper in self.keepers:
            user = keeper.user.get(None)
            # With no user, Ctrl-C may have kept this call from nudging for those behind it.
            if user is call or (user is None and (self.waiting or keeper.death)):
                keeper.nudge()

    def pop_first(self) -> Waiting | None:
        try:
            return self.waiting.popitem(last=False)[0]
        except KeyError:
            return None

    def turn_all_away(self, refusal: Callable[[], BaseException]) -> None:
        while (call := self.pop_first()) is not None:
            call.turn_away(refusal)

    def close(self, refusal: Callable[[], BaseException]) -> None:
        self.refusal = self.refusal or refusal
        self.turn_all_away(self.refusal)

    def calls(self) -> list[Any]:
        """Those that are waiting, and those that have a worker."""
        users = [keeper.user.get(None) for keeper in self.keepers]
        return [*list(self.waiting), *(u for u in users if u is not None and u not in self.keepers)]
