"""Threads as the operating system sees them. Only Linux's /proc is understood."""

import os
import re
from bisect import bisect
from contextlib import suppress

from . import proc

# These start threads for others, so they say nothing of whose a thread is.
_RUNTIME = re.compile(
    r"/(ld|libc|libm|libpthread|libgcc_s|lib(std)?c\+\+|libffi|_cffi_backend)[.-][^/]*$"
    r"|/(lib)?python[^/]*$|/lib-dynload/"
)
_STACK_TOP = 256 * 1024  # bytes; room for a thread's local storage and its outermost frames


def can_list() -> bool:
    # The ids in a /proc of another PID namespace cannot be matched with Python's threads.
    with suppress(OSError):
        return bool(proc.system.readlink("/proc/self") == str(os.getpid()))
    return False


def ids() -> set[int]:
    return set(map(int, proc.system.listdir("/proc/self/task")))


def name_of(thread: int) -> str:
    """Raises OSError if it has ended."""
    return os.fsdecode(proc.read(f"task/{thread}/comm").rstrip())


def turns(thread: int | None) -> bytes | None:
    """How much it has run. A process's id is that of its main thread."""
    with suppress(OSError):
        return proc.read(f"task/{thread}/schedstat", thread or 0)
    return None


def library_of(thread: int) -> str | None:
    """The path of the outermost code that a sleeping thread is in, other than C's and Python's.

    A stack holds the function that its thread began with, and the address that each call returns
    to. Nothing is unwound: any word that points into a file's code counts.
    """
    try:
        pointer = int(proc.read(f"task/{thread}/syscall").split()[-2], 16)  # or just "running"
        regions = [line.split(None, 5) for line in proc.read("maps").splitlines()]
        bounds = [[int(bound, 16) for bound in region[0].split(b"-")] for region in regions]
        starts = [start for start, _ in bounds]
        top = min(bounds[bisect(starts, pointer) - 1][1], pointer + _STACK_TOP)
        words = memoryview(proc.read_memory(pointer, (top - pointer) & ~7)).cast("P")
    except (OSError, IndexError, ValueError, TypeError):
        return None
    for word in reversed(words):
        index = bisect(starts, word) - 1
        region = regions[index]
        if index >= 0 and word < bounds[index][1] and b"x" in region[1] and len(region) == 6:
            path = os.fsdecode(region[5].rstrip())
            if os.path.isabs(path) and not _RUNTIME.search(path):
                return path
    return None
