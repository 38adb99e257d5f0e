"""How much the native heap has grown, by the allocator's own statistics.

glibc counts what is in use by walking over every free block, which takes long on a fragmented heap.
There, the statistics are read only as often as the work between two looks can pay for, and whenever
the process has changed in size. So growth that fits into the heap's holes may then go unseen.
"""

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable
from time import thread_time
from typing import Any

from . import proc
from .kind import CannotWatch, import_psutil, not_here

_CHEAP = 0.001  # seconds for a reading that is never put off
_WORK = 20  # how many times a dear reading's cost must pass before the next
_PROBE = 64 * 1024  # bytes; too large for a per-thread cache, and too small to be mapped alone


class Heap:
    def __init__(self, smallest: int) -> None:
        """A process that has grown or shrunk by `smallest` bytes is always worth a reading."""
        psutil = import_psutil("memory")
        if not hasattr(psutil, "heap_info"):  # musl has no statistics
            raise not_here("memory")
        if sys.platform == "linux" and not _sees_malloc(psutil.heap_info):
            raise CannotWatch(
                "memory cannot be watched, since another allocator, such as jemalloc or tcmalloc, "
                "has replaced glibc's; run without it, or list the other kinds by name"
            )
        self._heap_info, self._smallest = psutil.heap_info, smallest
        self._level = 0
        self._cost = self._read_at = 0.0
        self._size: int | None = None  # of the process at the last look, if readings are dear
        self._is_behind = False
        self.growth()

    def growth(self, *, must_read: bool = False) -> int:
        """The bytes that have come into use since the last call. Negative if more were freed."""
        size_before, self._size = self._size, self._size_if_dear()
        swelling = 0
        if size_before is not None and self._size is not None:
            swelling = self._size - size_before
            is_due = abs(thread_time() - self._read_at) > _WORK * self._cost
            if not (must_read or is_due or abs(swelling) >= self._smallest):
                self._is_behind = True
                return 0
        before, began = self._level, thread_time()
        self._level = _in_use(self._heap_info)
        self._read_at = thread_time()
        self._cost = self._read_at - began
        if self._size is None:
            self._size = self._size_if_dear()
        growth = self._level - before
        if self._is_behind:  # only so much is sure to have come since the last call
            growth = min(growth, max(swelling, 0))
        self._is_behind = False
        return growth

    def _size_if_dear(self) -> int | None:
        if self._cost < _CHEAP or sys.platform != "linux":
            return None
        return int(proc.read("statm").split()[5]) * mmap.PAGESIZE


def _in_use(heap_info: Callable[[], Any]) -> int:
    heap = heap_info()
    if sys.platform == "win32":  # there `mmap_used` includes the regions that hold `heap_used`
        return int(heap.heap_used)
    return int(heap.heap_used + heap.mmap_used)


@functools.cache
def _sees_malloc(heap_info: Callable[[], Any]) -> bool:
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    for _ in range(5):  # another thread may free something meanwhile
        before = _in_use(heap_info)
        block = libc.malloc(_PROBE)
        growth = _in_use(heap_info) - before
        libc.free(block)
        if growth > _PROBE // 2:
            return True
    return False
