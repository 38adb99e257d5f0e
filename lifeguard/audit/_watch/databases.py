"""SQLite connections, which need no descriptor and, before Python 3.13, are dropped in silence.

`connect` is given a subclass of Connection to make, unless its caller chose a class.
"""

import functools
import os
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from ..._platform.stdlib import get_ident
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
    return [each for each in _databases() if not each.has_file]


def is_born(birth: Birth | None) -> bool:
    """Whether this is the birth of an open database, and so of its files."""
    return any(each.birth is birth for each in _databases())


def _databases() -> list[Database]:
    connections = (reference() for reference in _open.keyrefs()) if _open else ()
    return [each for each in map(behind, connections) if each]


def behind(value: object) -> Database | None:
    """The open database of which this is the connection."""
    is_watched = getattr(type(value), "_is_watched", None) is _open
    return getattr(value, "_database", None) if is_watched else None


def path_of(database: Any) -> str:
    path = os.fsdecode(database) if isinstance(database, str | bytes | os.PathLike) else ""
    return path[5:].partition("?")[0] if path.startswith("file:") else path


def _connecting(database: object) -> None:
    opening = fd_births.Opening(births.note(), path_of(database), False)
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
            opening = fd_births.openings.get(fd)  # from `_connecting`, unless another thread's
            is_its = opening is not None and opening.birth.thread == get_ident()
            birth = opening.birth if opening and is_its else births.note()
            name = os.fsdecode(database)
            has_file = path_of(name) not in ("", ":memory:") and "mode=memory" not in name
            _open[self] = self._database = Database(f"sqlite:{name}", birth, has_file)

        def close(self) -> None:
            __tracebackhide__ = True
            super().close()
            _open.pop(self, None)
            self._database = None  # type: ignore[assignment]

        def __del__(self, listen: Any = dropped.listeners) -> None:
            if (database := getattr(self, "_database", None)) is not None:
                for listener in listen("fds"):
                    listener.hear(database.name, database.birth)
            if hasattr(super(), "__del__"):  # from Python 3.12, where it closes the database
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
