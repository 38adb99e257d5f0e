"""Python and native threads that were left running."""

import os
import sys
import threading
from contextlib import suppress
from functools import partial

from ..._platform.stdlib import DummyThread
from ..._platform.threads import OwnThread
from . import births, native_threads
from .kind import Census, Thing
from .options import Options


class Threads(Census[threading.Thread | int]):
    name = "threads"
    ends_by_itself = True

    def __init__(self, options: Options) -> None:
        self._sees_native = native_threads.can_list()
        if not self._sees_native:
            self.blind_spot = f"threads that C code starts cannot be seen on {sys.platform}"
        super().__init__(options)

    def present(self) -> set[threading.Thread | int]:
        # A Python thread's native one starts before it is listed, and ends after.
        native = native_threads.ids() if self._sees_native else set()
        found: set[threading.Thread | int] = set()
        for thread in threading.enumerate():
            if not isinstance(thread, DummyThread):  # C's; Python never sees it end
                native.discard(thread.native_id or 0)
                if not isinstance(thread, OwnThread):  # ours end when idle
                    found.add(thread)
        return found.union(native)

    def describe(self, key: threading.Thread | int, since: int) -> Thing | None:
        if not isinstance(key, int):
            turns = partial(native_threads.turns, key.native_id)
            return Thing(key, key.name, births.of_threads.get(key), token=id(key), activity=turns)
        if key in list(births.native_ids):
            return None
        with suppress(OSError):
            name = f"native:{native_threads.name_of(key)}"
            return Thing(key, name, None, activity=partial(native_threads.turns, key))
        return None

    def examine(self, thing: Thing) -> None:
        is_unknown = isinstance(thing.key, int) and not thing.detail
        if is_unknown and (path := native_threads.library_of(thing.key)) is not None:
            thing.library, thing.detail = path, f"in {os.path.basename(path)}"
