"""Memory mappings that the code made and left.

These are mappings of files, shared ones, and whatever `mmap.mmap` made. Libraries are left out, and
so is private anonymous memory that C code mapped: heaps and thread stacks are made of that.
"""

import ctypes
import functools
import gc
import mmap
import os
import re
import weakref
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

from . import births, proc
from .births import Birth
from .kind import Census, Thing, not_here
from .options import Options

_MAPPING = re.compile(rb"^(\w+)-(\w+) (....) \w+ \S+ ([1-9]\d*) +(.*)$", re.MULTILINE)
# What the C library and GPU drivers map for themselves, and multiprocessing's locks.
_KEPT = re.compile(
    r"/(lib|share)/(locale|zoneinfo)/|/gconv|/nscd/|/sss/mc/|^/dev/(nvidia|shm/sem\.)"
)
_ANONYMOUS = "anonymous"


class Mapping(NamedTuple):
    start: int
    size: int
    inode: int  # 0 for private anonymous memory
    path: str


class _Request(NamedTuple):
    birth: Birth
    inode: int  # 0 for anonymous memory
    pages: int  # 0 for the whole file


_requests: deque[_Request] = deque(maxlen=1024)


class Maps(Census[Mapping]):
    name = "maps"

    def __init__(self, options: Options) -> None:
        if not os.path.exists("/proc/self/maps"):
            raise not_here(self.name)
        _install()
        self._listed: set[Mapping] = set()
        self._private: dict[Mapping, weakref.ref[mmap.mmap]] = {}
        self._size, self._heard = b"", births.now()
        self._first = self._listed = self._list()
        self._explained: set[Birth] = set()
        super().__init__(options)

    def present(self) -> set[Mapping]:
        # The list is slow to read. It has not changed if the size of the address space has not,
        # unless one mapping took the place of another.
        heard, self._heard = self._heard, births.now()
        requests = _since(heard)
        size = proc.read("statm").partition(b" ")[0]
        if size != self._size or requests or not self._listed <= self._first:
            self._size, self._listed = size, self._list()
        if any(not request.inode for request in requests):
            self._find_private()
        for mapping, reference in list(self._private.items()):
            if (value := reference()) is None or value.closed:
                del self._private[mapping]
        self._explained = set()
        return self._listed | self._private.keys()

    def _list(self) -> set[Mapping]:
        found = _MAPPING.findall(proc.read("maps"))
        libraries = {inode for _, _, mode, inode, _ in found if b"x" in mode}
        return {
            Mapping(int(start, 16), int(end, 16) - int(start, 16), int(inode), os.fsdecode(path))
            for start, end, _, inode, path in found
            if inode not in libraries
        }

    def _find_private(self) -> None:
        """The system's list merges such a mapping with its neighbours, so look for its object."""
        listed = {mapping.start for mapping in (*self._listed, *self._private)}
        for value in gc.get_objects():
            start = _address(value) if issubclass(type(value), mmap.mmap) else None
            if start is not None and start not in listed:
                self._private[Mapping(start, len(value), 0, _ANONYMOUS)] = weakref.ref(value)

    def describe(self, key: Mapping, since: int) -> Thing | None:
        name = _ANONYMOUS if key.path.startswith("/dev/zero") else key.path
        inode = 0 if name == _ANONYMOUS else key.inode
        birth = None
        for request in _since(since):
            is_it = request.inode == inode and request.pages in (0, _pages(key.size))
            if is_it and request.birth not in self._explained:
                self._explained.add(birth := request.birth)
                break
        if birth is None and (not key.inode or _KEPT.search(name)):
            return None
        return Thing(key, name, birth, f"{key.size:,} bytes")

    def stands_for(self, value: Any, thing: Thing) -> bool:
        is_open = issubclass(type(value), mmap.mmap) and not value.closed
        return is_open and _pages(len(value)) == _pages(thing.key.size)


@functools.cache
def _install() -> None:
    births.on_event("mmap.__new__", _requested)


def _requested(fd: int, length: int, *details: object) -> None:
    with suppress(OSError):
        inode = 0 if fd == -1 else os.fstat(fd).st_ino
        _requests.append(_Request(births.note(), inode, _pages(length)))


def _since(time: int) -> list[_Request]:
    """Newest first."""
    if not _requests or _requests[-1].birth.time < time:
        return []
    return [request for request in reversed(list(_requests)) if request.birth.time > time]


def _pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE)


def _address(value: mmap.mmap) -> int | None:
    with suppress(TypeError, ValueError):  # read-only, or closed
        return ctypes.addressof(ctypes.c_char.from_buffer(value))
    return None
