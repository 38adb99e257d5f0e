"""SQLite connections, which need no descriptor and, before Python 3.13, are dropped in silence.

`connect` is given a subclass of Connection to make, unless its caller chose a class.
"""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from . import births, dropped, fd_births, imports
from .births import Birth


class Database(NamedTuple):
    name: str
    birth: Birth
    has_file: bool


_open: weakref.WeakKeyDictionary[object, Database] = weakref.WeakKeyDictionary()


@functools.cache
def install() -> None:
    births.on_event("sqlite3.connect", _connecting)
    imports.when_imported("sqlite3", _replace_connect)


def in_memory() -> list[Database]:
    databases = (_open.get(ref() or in_memory) for ref in _open.keyrefs()) if _open else ()
    return [database for database in databases if database and not database.has_file]


def behind(value: object) -> Database | None:
    """The open database of which this is the connection."""
    return _open.get(value) if getattr(type(value), "_is_watched", None) is _open else None


def _path(database: Any) -> str:
    path = os.fsdecode(database) if isinstance(database, str | bytes | os.PathLike) else ""
    return path[5:].partition("?")[0] if path.startswith("file:") else path


def _connecting(database: object) -> None:
    opening = fd_births.Opening(births.note(), _path(database), False)
    fd_births.openings[fd_births.lowest_free()] = opening


def _replace_connect(sqlite3: ModuleType) -> None:
    class Connection(sqlite3.Connection):  # type: ignore[name-defined,misc]
        __module__, __qualname__ = "sqlite3", "Connection"
        __slots__ = ("__weakref__", "_database")
        _is_watched = _open

        def __init__(self, database: Any, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            fd = fd_births.lowest_free()
            super().__init__(database, *args, **kwargs)
            opening = fd_births.openings.get(fd)
            birth = births.note() if opening is None else opening.birth
            name = f"sqlite:{os.fsdecode(database)}"
            _open[self] = self._database = Database(name, birth, fd_births.lowest_free() != fd)

        def close(self) -> None:
            __tracebackhide__ = True
            super().close()
            _open.pop(self, None)
            self._database = None  # type: ignore[assignment]

        def __del__(self, report: Any = dropped.report, version: Any = sys.version_info) -> None:
            if (database := getattr(self, "_database", None)) is not None:
                report(database.name, database.birth)
            if version >= (3, 13):
                super().__del__()

    def around(connect: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if births.recording and len(args) < 6:
                kwargs.setdefault("factory", Connection)
            return connect(*args, **kwargs)

        return wrapper

    births.wrap("sqlite3", "connect", around)
    births.wrap("sqlite3.dbapi2", "connect", around)
