"""Giving a closed model's memory back to the operating system. This concerns only glibc.

glibc keeps what is freed. `malloc_trim` returns the holes in every arena, but the free top only of
the main thread's. A model that was loaded on another thread leaves up to 64 MB at the top of that
thread's arena. `mallopt` would reach it, at the price of freezing the whole process's thresholds.

So the top is allocated, its pages are dropped while they are ours, and it is freed again. The
thread that does so cannot choose an arena, but `realloc` stays in that of its argument. A load
therefore makes a few small blocks in advance, as seeds for the large ones.
"""

import _thread
import ctypes
import mmap
import sys
from contextlib import suppress
from ctypes import c_int, c_size_t, c_void_p

from lifeguard import exiting

_BLOCKS = [8 << 20] * 16 + [1 << 20] * 8  # twice an arena's top, since holes are filled first
_SEED = 64
_WORTHWHILE = 4 << 20  # bytes freed, over any number of sessions, before the tops are cleared
_LEAST = 128 << 10  # about what the smallest session takes


def _glibc() -> ctypes.CDLL | None:
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        return None
    libc.realloc.restype, libc.realloc.argtypes = c_void_p, [c_void_p, c_size_t]
    libc.free.restype, libc.free.argtypes = None, [c_void_p]
    libc.madvise.argtypes = [c_void_p, c_size_t, c_int]
    libc.malloc_trim.argtypes = [c_size_t]
    return libc


_libc = _glibc()
_freed = 0  # since the tops were last cleared; a lost update only delays that


class Footprint:
    """The memory of one load. Make it on the thread that loads, just before."""

    def __init__(self) -> None:
        self._seeds = _plant()
        self._before = _resident()
        self._size = 0

    def settle(self, model_size: int) -> None:
        """Note that the load has ended, and give back its temporaries. Call it on that thread."""
        self._size = max(model_size, _resident() - self._before)
        if self._size >= _WORTHWHILE:
            _trim(_plant())

    def give_back(self, *, wait: bool = True) -> None:
        """Call this once the session has been freed, from any thread."""
        global _freed
        seeds, self._seeds = self._seeds, []
        _freed += max(self._size, _LEAST)
        if _freed < _WORTHWHILE:
            _free(seeds)
        else:
            _freed = 0
        if not wait and not exiting():
            with suppress(RuntimeError):  # no thread can start
                _thread.start_new_thread(_trim, (seeds,))  # Thread.start() would wait
                return
        _trim(seeds)


def _plant() -> list[int]:
    return [] if _libc is None else [_libc.realloc(None, _SEED) for _ in _BLOCKS]


def _free(blocks: list[int]) -> None:
    while blocks and _libc is not None:
        _libc.free(blocks.pop())


def _trim(seeds: list[int]) -> None:
    if _libc is None or exiting():
        return
    grown = []
    for size in _BLOCKS[: len(seeds)]:
        seed = seeds.pop()  # before it becomes invalid: an interrupt may leak, but not free twice
        block = _libc.realloc(seed, size)
        grown.append(block or seed)
        if block:
            start = block + -block % mmap.PAGESIZE
            _libc.madvise(start, size - mmap.PAGESIZE, mmap.MADV_DONTNEED)
    _libc.malloc_trim(0)
    while grown:
        # Freeing a large block that was mapped on its own would raise glibc's thresholds.
        _libc.free(_libc.realloc(grown.pop(), _SEED))


def _resident() -> int:
    if _libc is not None:
        with suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as statm:
            return int(statm.read().split()[1]) * mmap.PAGESIZE
    return 0
