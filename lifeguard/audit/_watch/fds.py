"""Files, sockets, pipes and databases that were left open, or closed only by the collector."""

import dataclasses
import gc
import io
import os
import re
import sys
import warnings
from contextlib import suppress

from . import databases, fd_births, fd_names, proc
from .births import Birth
from .databases import Database
from .dropped import Droppable
from .holders import held_by
from .kind import Thing, not_here
from .options import Options
from .proc import system

# Elsewhere, /dev/fd may list only the standard streams.
_FOLDER = {"linux": "/proc/self/fd", "darwin": "/dev/fd"}.get(sys.platform, "")
# What a C library opens for itself and keeps: to be woken by, for randomness, or to reach a GPU.
_KEPT_OPEN = re.compile(r"pipe|eventfd|/dev/(u?random|nvidia|dri/|kfd)")


class Fds(Droppable[tuple[object, ...]]):
    """A key is a Database, or a descriptor with its device, inode and latest opening.

    The opening tells a file from itself when it is closed and opened again between two looks.
    """

    name = "fds"

    def __init__(self, options: Options) -> None:
        if not proc.exists(_FOLDER):
            raise not_here(self.name)
        fd_births.install()
        databases.install()
        super().__init__(options)

    def present(self) -> set[tuple[object, ...]]:
        found: set[tuple[object, ...]] = set(databases.in_memory())
        opening = fd_births.openings.get
        for fd in map(int, system.listdir(_FOLDER)):
            if fd > 2:  # pytest's capture, for one, keeps replacing the standard streams
                try:
                    status = system.fstat(fd)
                except OSError:  # the listing's own
                    continue
                found.add((fd, status.st_dev, status.st_ino, opening(fd)))
        return found

    def describe(self, key: tuple[object, ...], since: int) -> Thing | None:
        if isinstance(key, Database):
            return Thing(key, key.name, key.birth, token=key.birth)
        fd = key[0]
        assert isinstance(fd, int)
        try:
            name = fd_names.name_of(fd)
            birth = fd_births.birth_of(fd, fd_births.path_of(fd), since)
            is_kept = birth is None and _KEPT_OPEN.match(name) and not system.get_inheritable(fd)
        except OSError:
            return None
        thing = Thing(key, name, birth, token=birth if databases.is_born(birth) else fd)
        thing.is_for_waking = not os.path.isabs(name)
        if is_kept:  # which library it was is not known, and there may be more than one
            thing.library, thing.passes = name, 2
        return thing

    def token_of(self, value: object) -> object:
        database = databases.behind(value)
        return fd_names.fd_of(value) if database is None else database.birth

    def identify(self, warning: warnings.WarningMessage) -> tuple[str, Birth] | None:
        if (database := databases.behind(warning.source)) is not None:
            return database.name, database.birth
        # The descriptor is still open. An event loop or a transport is known by its nearest one.
        fds = map(fd_names.fd_of, held_by([warning.source], deepest=4))
        fd = next((fd for fd in fds if fd is not None), None)
        with suppress(OSError):
            if fd is not None and (birth := fd_births.birth_of(fd, fd_births.path_of(fd))):
                is_loop = str(warning.message).startswith("unclosed event loop")
                return "event loop" if is_loop else fd_names.name_of(fd), birth
        return None

    def examine(self, thing: Thing) -> None:
        """C code may have opened a file that Python had just had open, under the same number."""
        if isinstance(thing.key, Database):
            return
        openings = list(fd_births.openings.values())
        if any(each.birth is thing.birth and each.is_file_object for each in openings):
            files = (each for each in gc.get_objects() if issubclass(type(each), io.FileIO))
            if not any(fd_names.fd_of(file) == thing.key[0] for file in files):
                thing.origin = dataclasses.replace(thing.origin, stack=())
