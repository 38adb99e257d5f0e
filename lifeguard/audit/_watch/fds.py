"""Files, sockets, pipes and databases that were left open, or closed only by the collector."""

import dataclasses
import gc
import io
import os
import re
import sys
from collections import deque
from collections.abc import Iterable

from .._recorder import Account
from . import databases, dropped, fd_births, fd_names
from .births import Birth
from .databases import Database
from .kind import Census, Thing, not_here
from .options import Options

# Elsewhere, /dev/fd may list only the standard streams.
_FOLDER = {"linux": "/proc/self/fd", "darwin": "/dev/fd"}.get(sys.platform, "")
# What a C library opens for itself and keeps: to be woken by, for randomness, or to reach a GPU.
_KEPT_OPEN = re.compile(r"pipe|eventfd|/dev/(u?random|nvidia|dri/|kfd)")
_listdir, _fstat = os.listdir, os.fstat  # as they are before a test mocks them


class Fds(Census[tuple[object, ...]]):
    """A key is a Database, or a descriptor with its device, inode and latest opening.

    The opening tells a file from itself when it is closed and opened again between two looks.
    """

    name = "fds"

    def __init__(self, options: Options) -> None:
        if not os.path.isdir(_FOLDER):
            raise not_here(self.name)
        fd_births.install()
        databases.install()
        self._drops: deque[tuple[str, Birth]] = deque()
        self._dropped: dict[Birth, Thing] = {}
        super().__init__(options)

    def present(self) -> set[tuple[object, ...]]:
        found: set[tuple[object, ...]] = set(databases.in_memory())
        opening = fd_births.openings.get
        for fd in map(int, _listdir(_FOLDER)):
            if fd > 2:  # pytest's capture, for one, keeps replacing the standard streams
                try:
                    status = _fstat(fd)
                except OSError:  # the listing's own
                    continue
                found.add((fd, status.st_dev, status.st_ino, opening(fd)))
        return found

    def describe(self, key: tuple[object, ...], since: int) -> Thing | None:
        if isinstance(key, Database):
            return Thing(key, key.name, key.birth)
        fd = key[0]
        assert isinstance(fd, int)
        try:
            name = fd_names.name_of(fd)
            birth = fd_births.birth_of(fd, fd_births.path_of(fd), since)
            is_kept = birth is None and _KEPT_OPEN.match(name) and not os.get_inheritable(fd)
        except OSError:
            return None
        # Which library it was is not known, and there may be more than one.
        return (
            Thing(key, name, None, library=name, passes=2) if is_kept else Thing(key, name, birth)
        )

    def begin(self) -> None:
        dropped.listen(self._hear_of_drop)

    def _hear_of_drop(self, name: str, birth: Birth) -> None:
        self._drops.append((name, birth))

    def look(self, account: Account | None) -> None:
        super().look(account)
        while self._drops:
            name, birth = self._drops.popleft()
            thing = Thing(birth, name, birth, "closed only by the collector", is_final=True)
            thing.charge(account)
            self._dropped.setdefault(birth, thing)

    def things(self) -> Iterable[Thing]:
        return [*super().things(), *self._dropped.values()]

    def forget(self, thing: Thing) -> None:
        super().forget(thing)
        self._dropped.pop(thing.key, None)

    def stands_for(self, value: object, thing: Thing) -> bool:
        if (database := databases.behind(value)) is not None:
            return database.birth is thing.birth
        return not thing.is_final and fd_names.fd_of(value) == thing.key[0]

    def examine(self, thing: Thing) -> None:
        """C code may have opened a file that Python had just had open, under the same number."""
        if isinstance(thing.key, Database):
            return
        openings = list(fd_births.openings.values())
        if any(each.birth is thing.birth and each.is_file_object for each in openings):
            files = (each for each in gc.get_objects() if issubclass(type(each), io.FileIO))
            if not any(fd_names.fd_of(file) == thing.key[0] for file in files):
                thing.origin = dataclasses.replace(thing.origin, stack=())

    def stop(self) -> None:
        dropped.stop(self._hear_of_drop)
