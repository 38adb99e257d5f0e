"""Giving freed memory back to the operating system. This concerns only glibc.

    footprint = Footprint()          # on the thread that loads, just before
    ...                              # load anything
    footprint.settle()               # on that thread, whether or not the load succeeded
    ...                              # use it, and free it
    footprint.give_back(wait=False)  # once, from any thread; at exit it is a waste of time

glibc keeps what is freed. `malloc_trim` returns the holes in every arena, but the free top only of
the main thread's. A model that was loaded on another thread leaves up to 64 MB at the top of that
thread's arena. `mallopt` would reach it, at the price of freezing the whole process's thresholds.

So the top is allocated, its pages are dropped while they are ours, and it is freed again. The
thread that does so cannot choose an arena, but `realloc` stays in that of its argument. A load
therefore makes a few small blocks in advance, as seeds for the large ones. So does `note_work`, for
a thread that only uses what was loaded.
"""

import ctypes
import math
import mmap
import os
import sys
from contextlib import suppress
from ctypes import c_int, c_size_t, c_void_p

from .stdlib import get_ident
from .threads import threads

_TOP = 64 << 20  # the most that an arena's top can hold
# The blocks, as divisors of the top. Holes are filled before the top, but once the blocks of one
# size are placed, each hole has room for only one of the next.
_SHARES = [share for share in (8, 16, 32, 64) for _ in range(16)]
_SEED = 64
_WORTHWHILE = 4 << 20  # bytes


def _glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "malloc_trim"):
        return None
    libc.realloc.restype, libc.realloc.argtypes = c_void_p, [c_void_p, c_size_t]
    libc.free.restype, libc.free.argtypes = None, [c_void_p]
    libc.madvise.argtypes = [c_void_p, c_size_t, c_int]
    libc.malloc_trim.argtypes = [c_size_t]
    return libc


_libc = _glibc()

# glibc then writes to all that is freed, so clearing a top would take seconds and bring it back.
_IS_POISONED = os.environ.get("MALLOC_PERTURB_", "") not in ("", "0")

# Since the tops were last cleared: the bytes of the loads that have been freed, and the least
# memory that was resident before one of them loaded. A lost update only delays the next clearing.
_freed = 0
_floor = math.inf
_arenas: dict[int, list[int]] = {}  # the seeds of one of those loads in each arena, by its address

_workers: dict[int, list[int]] = {}  # the seeds of each thread that has called `note_work`
# What the last `give_back_after_work` left resident. It is unknown after a large change, as new
# work may have begun meanwhile.
_resident_at_rest: int | None = 0


class Footprint:
    """The memory of one load. Make it on the thread that loads, just before."""

    def __init__(self) -> None:
        self._seeds = _plant()
        self._before = _resident()
        self._size = 0

    def settle(self, known_size: int = 0) -> None:
        """Note that the load has ended, and give back its temporaries. Call it on that thread.

        `known_size` is in bytes. It helps where other threads free memory during the load.
        """
        self._size = max(known_size, _resident() - self._before)
        if self._size >= _WORTHWHILE:
            _clear_tops([_plant()], 2 * self._size)

    def give_back(self, *, wait: bool = True) -> None:
        """Call this once what was loaded has been freed, from any thread.

        Without `wait`, that is left to another thread or, for little memory, to a later call.
        """
        if _libc is None:
            return
        global _freed, _floor
        small = _freed + self._size < _WORTHWHILE
        if wait:
            _libc.malloc_trim(0)
        else:
            is_worthwhile = not small or _resident() - self._before >= _WORTHWHILE
            if is_worthwhile and threads.start(self.give_back):
                return
        freed, floor = _freed + self._size, min(_floor, self._before)
        seeds, self._seeds = self._seeds, []
        if seeds and _arenas.setdefault(seeds[-1] // _TOP, seeds) is not seeds:
            _free(seeds)
        if freed < _WORTHWHILE:
            _freed, _floor = freed, floor
            return
        # However little seems to be left: loads take turns in several arenas, so what stayed in
        # these would be part of the next load's floor, and the remainders would add up.
        _freed, _floor = 0, math.inf
        _clear_tops(_take_all(_arenas), int(max(_resident() - floor, 0)) + 2 * freed)


def note_work() -> None:
    """Say that this thread allocates memory which `give_back_after_work` should return."""
    if get_ident() not in _workers:
        _workers[get_ident()] = _plant()


def give_back_after_work() -> None:
    """Call this from any thread, once that memory has been freed."""
    global _resident_at_rest
    before, resident = _resident_at_rest, _resident()
    arenas = _take_all(_workers)
    if before is None or abs(resident - before) >= _WORTHWHILE:
        _clear_tops(arenas, _TOP)
        is_steady = before is None and abs(_resident() - resident) < _WORTHWHILE
        _resident_at_rest = resident if is_steady else None
    for seeds in arenas:
        _free(seeds)


def _plant() -> list[int]:
    if _libc is None or _IS_POISONED:
        return []
    return [_libc.realloc(None, _SEED) for _ in _SHARES]


def _take_all(seeds: dict[int, list[int]]) -> list[list[int]]:
    return [seeds.pop(key, []) for key in seeds.copy()]


def _free(blocks: list[int]) -> None:
    while blocks and _libc is not None:
        _libc.free(blocks.pop())


def _clear_tops(arenas: list[list[int]], reach: int) -> None:
    """Drop the pages at the top of each list of seeds' arena. `reach` guesses at the free bytes."""
    if _libc is None:
        return
    stubs = []
    for seeds in arenas:
        blocks = []
        for share in _SHARES[: len(seeds)]:
            size = max(min(reach, _TOP) // share, mmap.PAGESIZE)  # a realloc to 0 bytes would free
            seed = seeds.pop()  # before it is invalid: an interrupt may leak, but not free twice
            block = _libc.realloc(seed, size)
            blocks.append(block or seed)
            if block:
                start, end = block + -block % mmap.PAGESIZE, block + size
                _libc.madvise(start, end - end % mmap.PAGESIZE - start, mmap.MADV_DONTNEED)
        # Freeing a large block that was mapped on its own would raise glibc's thresholds.
        stubs += [_libc.realloc(block, _SEED) for block in blocks]
    _libc.malloc_trim(0)
    _free(stubs)


def _resident() -> int:
    if _libc is not None:
        with suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as statm:
            return int(statm.read().split()[1]) * mmap.PAGESIZE
    return 0
