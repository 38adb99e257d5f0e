"""Noticing threads that overwrite what each other have put in one IOBinding.

A lock makes each call safe, but a request is several calls:

    thread A    bind x                  run, and get B's result
    thread B              bind x

So a thread is refused once something that it bound has been bound by another, until it binds that
again. One that binds nothing is taken to be running or reading for another, and is never refused.
asyncio's tasks count as threads.
"""

import asyncio
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from lifeguard import BusyError

Place = tuple[str, str]  # "inputs" or "outputs", and a name


@dataclass(eq=False)
class _User:
    places: set[Place] = field(default_factory=set)  # those that it has bound
    owns_outputs: bool = True  # false once another has reset them, or run on other inputs


class Turns:
    """Its methods are called under the binding's lock."""

    def __init__(self, name: str) -> None:
        self.is_shared = False  # whether a second user has ever bound anything
        self._name = name
        self._users: weakref.WeakKeyDictionary[Any, _User] = weakref.WeakKeyDictionary()
        self._latest: dict[Place, _User] = {}  # who bound each place last

    def note_binding(self, side: str, name: str | None) -> None:
        """Note that a name has been bound or, with None, that the side has been cleared."""
        me = self._users.setdefault(_caller(), _User())
        self.is_shared = self.is_shared or len(self._users) > 1
        if name is None:
            me.places = {place for place in me.places if place[0] != side}
            self._latest = {place: by for place, by in self._latest.items() if place[0] != side}
        else:
            me.places.add((side, name))
            self._latest[side, name] = me
        if side == "outputs":
            for user in self._users.values():
                user.owns_outputs = user is me

    def check_run(self) -> None:
        """Refuse a run on what another has bound, or else note whose its outputs will be."""
        me = self._users.get(_caller())
        if me is not None and not self._is_intact(me):
            raise self._refusal()
        for user in self._users.values():
            user.owns_outputs = self._is_intact(user)

    def check_read(self) -> None:
        me = self._users.get(_caller())
        if me is not None and not me.owns_outputs:
            raise self._refusal()

    def _is_intact(self, user: _User) -> bool:
        return all(self._latest.get(place) is user for place in user.places)

    def _refusal(self) -> BusyError:
        return BusyError(
            f"another thread or task has used {self._name!r} in the middle of this one's request. "
            "Make a binding for each thread, or hold a lock from the first bind to the last read."
        )


def _caller() -> object:
    try:
        return asyncio.current_task() or threading.current_thread()
    except RuntimeError:  # no loop is running
        return threading.current_thread()
