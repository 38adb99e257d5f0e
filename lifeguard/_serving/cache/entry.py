"""One version of a key. Its handles leave all the ordering to the core:

    cache
     ├── entrances                  closing this retires them all; its destructor closes the cache
     │    └── entrance ┄┄┄┐         closing this retires the entry; its destructor closes the charge
     │         └── door   ┆         what callers lease; its value is what `load` returned
     └── charge           ┆         its destructor gives the entry's size back to the budget
          └── contents <┄┄┘         from `adopt`: owns all that `load` made

So the contents stay open until the last lease has ended, and the charge lasts for as long as a
share, a view or a call keeps any part of them from being destroyed.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from math import inf
from time import monotonic
from typing import Any
from weakref import ref

from ..._calls import call
from ..._core.arguments import RUNS_LATER
from ..._core.handle import Handle
from ..._core.node import owned
from ..._errors import ClosedError
from ..._gate import Lease
from ..._gate.terms import DONE
from ..adopt import adopt
from ..slot import Slot
from .ledger import Ledger, stamp_of
from .policy import Usage
from .settings import Size
from .wait import Wait, current_holder, working_for

_PATIENCE = 0.1  # seconds for which a load counts on an entry that is held up in leaving


class Entry:
    # Slots, and few objects behind them, keep a hit among many entries within the CPU's caches.
    __slots__ = (
        "_charge", "_contents", "_door", "_entrance", "_is_released", "_ledger", "_old_door",
        "_probed_at", "_stamp", "_stray", "_turnover", "_wake", "asked_at", "error",
        "expected_until", "given", "has_opened", "idle_limit", "is_leaving", "is_loaded",
        "is_retired", "is_sized", "key", "label", "last_busy", "replaces", "since", "size", "usage",
        "waits",
    )  # fmt: skip

    # These exist once it has loaded.
    _door: Handle[Any]
    _old_door: Handle[Any]  # the one that was last probed
    _entrance: Handle[Any]
    _contents: Handle[Any]
    given: Handle[Any]  # the handle that `load` returned, or else the contents

    def __init__(
        self, key: Hashable, label: str, usage: Usage, ledger: Ledger, wake: Callable[[], object]
    ) -> None:
        self.key, self.label, self.usage, self._wake = key, label, usage, wake
        self.size: Size = 0
        self.idle_limit = inf
        self.waits: dict[Wait, None] = {}
        self.error: BaseException | None = None
        self.replaces: Entry | None = None
        # Its stages, in order. None of them is ever unset.
        self.is_sized = False
        self.is_loaded = False
        self.has_opened = False  # to hits
        self.is_leaving = False
        self.is_retired = False  # its entrance has been closed
        self.asked_at = self.since = monotonic()
        self.expected_until = inf  # once it is leaving: until when a load may count on its room

        self._charge: Handle[Any] | None = None
        self._is_released = False
        self._stray: Handle[Any] | None = None
        self._probed_at: float | None = None
        self._turnover: float | None = None

        self.last_busy = self.since
        self._ledger, self._stamp = ledger, stamp_of(self)

    # Loading

    def load(
        self, load: Callable[[Any], object], cache: Handle[Any], entrances: Handle[Any]
    ) -> None:
        """Run under a call, so that closing the cache stops the load and waits for it."""
        name = f"{self.label} in {cache.name}"
        try:
            with cache.lease():  # a handle that is made after its owner's destruction is leaked
                charge = Handle(self, Entry._release, name=name, owner=cache, warn=False)
                self._charge = charge
            call(charge, lambda _: self._fill(partial(load, self.key), charge, entrances))
        except BaseException as error:
            _clear_frames(error)
            if self._charge is not None:
                self._charge.close(cancel=False, wait=False)
            raise
        self.last_busy = self.since = monotonic()
        self.is_loaded = True

    def _fill(
        self, load: Callable[[], object], charge: Handle[Any], entrances: Handle[Any]
    ) -> None:
        def checked() -> object:
            if (result := load()) is None:
                raise ValueError(f"load({self.label}) returned None")
            return result

        self._contents = adopt(checked, close=self._close_stray, name=charge.name, owner=charge)
        # An entrance that was made after its owner had been destroyed would be leaked.
        with self._contents.lease() as result, entrances.lease():
            self.given = _handle_of(result) or self._contents
            if self.given.closed:
                raise ClosedError(f"load({self.label}) returned {self.given.name!r}, closed")
            # What has been in a Slot is never destroyed on an event loop's thread.
            for handle in {self._contents, self.given}:
                Slot(handle)
            self._entrance = Handle(
                self,
                lambda entry: entrances.closed or entry.close_contents(),
                name=charge.name,
                owner=entrances,
                needs=[self._contents],
                cancel=Entry._cancel_stray,
                warn=False,
            )
            self._door = self._old_door = self._new_door(result)

    def _new_door(self, result: object) -> Handle[Any]:
        entrance = self._entrance
        return Handle(result, self._door_drained, name=entrance.name, owner=entrance, warn=False)

    # A stray is a handle that `load` returned but `adopt` did not take: it has another owner, was
    # made on another thread, or is a Library. It is the entry's to close all the same.

    def _close_stray(self, result: object) -> None:
        self._stray = handle = _handle_of(result)  # if closed already, a share may still keep it
        if handle is not None and not handle.closed:
            handle.close(cancel=False, wait=False)

    def _cancel_stray(self) -> None:
        if not self.given.closed:
            self.given.cancel(owned=True)

    # Leases

    def lease(self, trunk: Lease[Any] | None = None) -> Lease[Any] | None:
        """A new lease, or a branch of `trunk`. None if the entry takes no more."""
        while True:
            door, ledger, lease = self._door, self._ledger, None
            try:
                lease = door.lease() if trunk is None else trunk.branch()
                stamp = ref(lease, self._stamp)
                ledger.records[ref(lease, ledger.forget)] = self, current_holder(), stamp
                return lease
            except ClosedError:
                if door is self._door:
                    return None
            except BaseException:
                if lease is not None:
                    lease.release()
                raise

    @property
    def leases(self) -> int:
        return sum(door.leases for door in {self._door, self._old_door}) if self.is_loaded else 0

    @property
    def is_kept(self) -> bool:
        """Whether its leases and calls have ended, and a share or a view from outside keeps it."""
        if not self.is_loaded or self.leases:
            return False
        parts = set(owned([self._contents._node, self.given._node, self._entrance._node]))
        is_shared = any(not parts.issuperset(part.dependants()) for part in parts)
        return is_shared and not any(part.calls() for part in parts)

    @property
    def owed(self) -> list[Wait]:
        """Those who waited for it, and have yet to take their lease."""
        return [wait for wait in self.waits.copy() if not wait.is_reload]

    def idle_time(self) -> float:
        """Ask after a look at the ledger."""
        if not self.is_loaded or self.leases or self.owed:
            self.last_busy = monotonic()
            return 0.0
        last = self.last_busy
        return monotonic() - last

    def probe(self) -> None:
        """Set `turnover`, and wake the keeper, once the present leases have ended.

        They are left on a closed door, and later ones get a new door, so no hit is held up.
        """
        if self._probed_at is not None:
            return
        old = self._door
        with suppress(ClosedError), old.lease() as result:
            self._old_door = old
            self._door = self._new_door(result)
            self._probed_at = monotonic()
            old.close(cancel=False, wait=False)

    def end_probe(self) -> bool:
        """Forget the outcome of a probe. False if it has none yet."""
        if self.turnover is None:
            return False
        self._probed_at = self._turnover = None
        return True

    def _door_drained(self, _result: object) -> None:
        if (began := self._probed_at) is not None and self._turnover is None:
            self._turnover = monotonic() - began
            self._wake()

    @property
    def turnover(self) -> float | None:
        """How long the leases that were probed took to end, once they have."""
        if self._probed_at is not None and self._old_door.destroyed:
            self._door_drained(None)  # in case Ctrl-C cut that short
        return self._turnover

    # Leaving

    def retire(self) -> None:
        """Take no more leases. The last one out, or this call, destroys the contents."""
        try:
            self._entrance.close(cancel=False, wait=False)
        finally:
            self.expected_until = monotonic() + _PATIENCE + 2 * (self.turnover or 0)
            self.is_retired = True
            self._wake()

    def close_contents(self) -> None:
        if self._charge is not None and not self._charge.closed:
            context = copy_context()
            context.run(working_for.set, self)
            context.run(self._charge.close, cancel=False, wait=False)

    @property
    def was_interrupted(self) -> bool:
        """Whether Ctrl-C cut the entrance's destructor short."""
        return self._entrance.destroyed and self._charge is not None and not self._charge.closed

    def _release(self) -> None:
        self._is_released = True
        self._wake()

    @property
    def is_destroyed(self) -> bool:
        if self._charge is None:
            return self.error is not None
        is_released = self._is_released or self._charge.destroyed
        # A stray that is a share, or was detached, is done with though it is not `destroyed`.
        return is_released and (self._stray is None or self._stray._node.state == DONE)


def _handle_of(result: object) -> Handle[Any] | None:
    if isinstance(result, Handle):
        return result
    if type(result).__module__ == "_cffi_backend":  # an attribute would be read through the pointer
        return None
    handle = getattr(result, "handle", None)
    return handle if isinstance(handle, Handle) else None


def _clear_frames(error: BaseException) -> None:
    """A caller may keep the error, which must not keep a half-built model through its traceback."""
    errors, seen = [error], {id(error)}
    for each in errors:
        for frame, _ in traceback.walk_tb(each.__traceback__):
            if not frame.f_code.co_flags & RUNS_LATER:  # clearing one of those would close it
                with suppress(RuntimeError):  # it is still running
                    frame.clear()
        for other in (each.__cause__, each.__context__, *getattr(each, "exceptions", ())):
            if isinstance(other, BaseException) and id(other) not in seen:
                seen.add(id(other))
                errors.append(other)
