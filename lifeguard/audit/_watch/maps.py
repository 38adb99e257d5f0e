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
# A device's memory is its driver's heap, and a semaphore is judged by its name, in `ipc.py`.
_NOT_MAPS = re.compile(r"/dev/(?!shm/)|/dev/shm/sem\.")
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
    promotions: int


_requests: deque[_Request] = deque(maxlen=1024)


class Maps(Census[Mapping]):
    name = "maps"

    def __init__(self, options: Options) -> None:
        if not proc.exists("/proc/self/maps"):
            raise not_here(self.name)
        _install()
        self._listed: set[Mapping] = set()
        self._private: dict[Mapping, weakref.ref[mmap.mmap]] = {}
        self._size, self._heard = b"", births.now()
        self._first = self._listed = mappings()
        self._explained: set[Birth] = set()
        super().__init__(options)

    def present(self) -> set[Mapping]:
        # The list is slow to read. It has not changed if the size of the address space has not,
        # unless one mapping took the place of another.
        heard, self._heard = self._heard, births.now()
        requests = _since(heard)
        size = proc.read("statm").partition(b" ")[0]
        if size != self._size or requests or not self._listed <= self._first:
            self._size, self._listed = size, mappings()
        if anonymous := [request for request in requests if not request.inode]:
            self._find_private(is_young=anonymous[-1].promotions == _promotions())
        for mapping, reference in list(self._private.items()):
            if (value := reference()) is None or value.closed:
                del self._private[mapping]
        self._explained = set()
        return self._listed | self._private.keys()

    def _find_private(self, is_young: bool) -> None:
        """The system's list merges such a mapping with its neighbours, so look for its object."""
        listed = {mapping.start for mapping in (*self._listed, *self._private)}
        for value in gc.get_objects(0) + gc.get_objects(1) if is_young else gc.get_objects():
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
        if birth is None and (not key.inode or _NOT_MAPS.match(name)):
            return None
        return Thing(key, name, birth, f"{key.size:,} bytes", _pages(key.size))

    def token_of(self, value: Any) -> object:
        is_open = issubclass(type(value), mmap.mmap) and not value.closed
        return _pages(len(value)) if is_open else None


def mappings() -> set[Mapping]:
    """Those of files and of shared memory, other than libraries."""
    found = _MAPPING.findall(proc.read("maps"))
    libraries = {inode for _, _, mode, inode, _ in found if b"x" in mode}
    return {
        Mapping(int(start, 16), int(end, 16) - int(start, 16), int(inode), os.fsdecode(path))
        for start, end, _, inode, path in found
        if inode not in libraries
    }


@functools.cache
def _install() -> None:
    births.on_event("mmap.__new__", _requested)


def _requested(fd: int, length: int, *details: object) -> None:
    with suppress(OSError):
        inode = 0 if fd == -1 else proc.system.fstat(fd).st_ino
        _requests.append(_Request(births.note(), inode, _pages(length), _promotions()))


def _promotions() -> int:
    """How many passes of the collector have moved objects to its oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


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
