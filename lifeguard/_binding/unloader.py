"""Unloading a shared library once that is safe.

A thread that has called into a library may have left a TLS destructor with its code, to run when
the thread ends. So the unload waits for every such thread but the main one, which outlives it.
"""

import ctypes
import os
import threading
import time
import weakref

from .._core.collector import in_collector
from .._core.process import process
from .._platform import mappings, os_threads
from .._platform.threads import threads

# How long a close waits for threads that Python has finished with to be gone at OS level.
_GRACE = 1.0


class _Visit:
    """Lives in a thread's locals, and so dies when Python has finished with that thread."""


class Unloader:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._handle = library._handle
        self._fate: dict[None, object] = {}  # the first to set it either unloads, or calls that off
        self._pid = process.pid
        self._local = threading.local()
        self._callers: dict[os_threads.OSThread, weakref.ref[_Visit]] = {}
        self._wanted = False

    def note_caller(self) -> None:
        if hasattr(self._local, "visit"):
            return
        visit = _Visit()
        if not os_threads.is_main():
            if (thread := os_threads.current()) is None:
                self.call_off()  # its end cannot be seen, so never unload
            else:
                self._forget_gone()
                # Not twice: a visit made while the thread's locals are being cleared never dies.
                self._callers.setdefault(thread, weakref.ref(visit, self._visit_ended))
        self._local.visit = visit

    def call_off(self) -> bool:
        """Keep the library mapped for good. False if it has been unloaded."""
        return self._fate.setdefault(None, None) is None

    def unload(self, _value: object) -> None:
        """The library's destructor."""
        _waiting.add(self)
        self._wanted = True
        if not self._finish(0.0 if in_collector() else _GRACE):
            self._visit_ended()

    def _visit_ended(self, _ref: object = None) -> None:
        if self._wanted and process.exiting is None and self._pid == os.getpid():
            threads.start(lambda: self._finish(float("inf"), is_late=True))

    def _finish(self, patience: float, *, is_late: bool = False) -> bool:
        """Unload, or leave that to the end of a live caller. False if out of patience."""
        deadline, pause = time.monotonic() + patience, 0.0002
        while self._forget_gone():
            if any(visit() for visit in list(self._callers.values())):
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(pause)
            pause = min(1.5 * pause, _GRACE)
        _waiting.discard(self)
        mine = object()
        if not (is_late and process.exiting) and self._fate.setdefault(None, mine) is mine:
            mappings.unload(self._handle)
        return True

    def _forget_gone(self) -> int:
        """Returns the number of callers left."""
        for thread in list(self._callers):
            if thread.is_gone():
                self._callers.pop(thread, None)
        return len(self._callers)


# The unloads that have been put off. Their libraries' handles may be gone.
_waiting: set[Unloader] = set()
