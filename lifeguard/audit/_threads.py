"""Threads that a block leaves running.

Python has no hook for the start of a thread, so the first watch wraps `Thread.start`. The wrapper
stays, as others may have wrapped it since, and does nothing while there is no watch. Threads that
C code started are found in /proc.
"""

import functools
import os
import threading
import weakref
from contextlib import suppress
from typing import Any

from ._entry import Entry
from ._recorder import Account, Origin, recorder
from ._stack import lines

_watches: dict["ThreadWatch", None] = {}
_origins: weakref.WeakKeyDictionary[threading.Thread, Origin] = weakref.WeakKeyDictionary()


class ThreadWatch:
    def __init__(self, account: Account) -> None:
        _wrap_start()
        self._account = account
        self._known: set[threading.Thread | int] = {*_native_ids(), *threading.enumerate()}
        _watches[self] = None

    def strays(self) -> dict[threading.Thread | int, Entry]:
        """The new threads that the account answers for and does not allow."""
        found: dict[threading.Thread | int, Entry] = {}
        native = _native_ids() - self._known
        for thread in threading.enumerate():
            if isinstance(thread, threading._DummyThread):  # C's; Python never sees it end
                continue
            native.discard(thread.native_id or 0)
            if thread in self._known or thread.name.startswith("lifeguard"):  # ours end when idle
                continue
            origin = _origins.get(thread)
            stack = () if origin is None else origin.stack
            is_ours = origin is None or self._account.answers_for(origin)
            if is_ours and not self._account.allow.matches(thread.name, stack):
                found[thread] = Entry("thread", thread.name, stack=lines(stack))
        for native_id in sorted(native):
            with suppress(OSError), open(f"/proc/self/task/{native_id}/comm", "rb") as comm:
                name = f"native:{os.fsdecode(comm.read().rstrip())}"
                if not self._account.allow.matches(name, ()):
                    found[native_id] = Entry("thread", name)
        return found

    def settle(self) -> list[Entry]:
        """The strays, which no enclosing block will report again."""
        found = self.strays()
        for watch in list(_watches):
            watch._known = watch._known.union(found)
        return list(found.values())

    def stop(self) -> None:
        _watches.pop(self, None)


def _native_ids() -> set[int]:
    try:
        # The ids in a /proc of another PID namespace cannot be matched with Python's threads.
        is_ours = os.readlink("/proc/self") == str(os.getpid())
        return set(map(int, os.listdir("/proc/self/task"))) if is_ours else set()
    except OSError:
        return set()


@functools.cache
def _wrap_start() -> None:
    earlier = threading.Thread.start

    @functools.wraps(earlier)
    def start(self: threading.Thread, *args: Any, **kwargs: Any) -> None:
        if _watches:
            _origins.setdefault(self, recorder.origin() or Origin((), (), None))
        earlier(self, *args, **kwargs)

    threading.Thread.start = start  # type: ignore[method-assign]
