"""Where each file descriptor came from.

An audit event comes before its descriptor exists, but the system always gives out the lowest free
number. A wrapper learns the number afterwards. Nothing hears of a close, so a note may be about an
earlier file with the same number, and each is checked against the file that is there now.
"""

import functools
import os
from contextlib import suppress
from typing import Any, NamedTuple

from . import births
from .births import Birth
from .proc import OwnPath, system

_MAKERS = ("pipe", "pipe2", "dup", "dup2", "openpty", "eventfd", "memfd_create", "pidfd_open")


class Opening(NamedTuple):
    birth: Birth
    path: str
    is_file_object: bool


openings: dict[int, Opening] = {}
_others: dict[int, tuple[Birth, os.stat_result]] = {}


@functools.cache
def install() -> None:
    births.on_event("open", _opening)
    births.on_event("os.scandir", lambda path: _opening(path or ".", None, 0))
    births.on_event("mmap.__new__", _mapping)
    for name in (*_MAKERS, "timerfd_create"):
        births.after_call("os", name, _made)
    births.after_call("os", "forkpty", lambda result: _made(result[1]))
    births.after_call("socket", "socket.__init__", lambda socket: _adopted(socket.fileno()))
    for name in ("EpollSelector", "KqueueSelector"):
        births.after_call("selectors", f"{name}.__init__", lambda each: _made(each.fileno()))


def lowest_free() -> int:
    try:
        fd: int = system.dup(2)
    except OSError:
        return -1
    system.close(fd)
    return fd


def _opening(path: Any, mode: str | None, flags: int) -> None:
    if isinstance(path, int):
        _adopted(path)
    elif isinstance(path, str | bytes | os.PathLike) and not isinstance(path, OwnPath):
        openings[lowest_free()] = Opening(births.note(), os.fsdecode(path), mode is not None)


def _mapping(fd: int, *details: object) -> None:
    if fd != -1:
        with suppress(OSError):
            _others[lowest_free()] = births.note(), system.fstat(fd)


def _made(result: int | tuple[int, ...]) -> None:
    if result in (0, 1, 2):  # pytest's capture redirects these a dozen times in each test
        return
    birth = births.note()
    for fd in result if isinstance(result, tuple) else (result,):
        with suppress(OSError, TypeError):
            _others[fd] = birth, system.fstat(fd)
            openings.pop(fd, None)


def _adopted(fd: int) -> None:
    """An object now stands for this descriptor, which may be older than it."""
    with suppress(OSError, TypeError, OverflowError):
        status = system.fstat(fd)
        if fd not in _others or not os.path.samestat(_others[fd][1], status):
            _others[fd] = births.note(), status


def birth_of(fd: int, name: str, since: int = -1) -> Birth | None:
    """The birth of the file that has this descriptor and name. Raises OSError if it is closed."""
    status = system.fstat(fd)

    def is_it(opening: Opening) -> bool:
        if opening.birth.time < since:
            return False
        if (last := os.path.basename(opening.path)) and last in os.path.basename(name):
            return True  # also once it is deleted, and for a database's journal
        if os.path.dirname(name) == opening.path and not status.st_nlink:
            return True  # a TemporaryFile is opened by its folder
        with suppress(OSError, ValueError):
            return os.path.samestat(system.stat(opening.path), status)
        return False

    # What Python opens is never inheritable, so such a file is C code's, whatever its name.
    is_pythons = not system.get_inheritable(fd)
    if is_pythons and (opening := openings.get(fd)) is not None and is_it(opening):
        return opening.birth
    birth, noted = _others.get(fd) or (None, status)
    if birth is not None and birth.time > since and os.path.samestat(noted, status):
        return birth
    # Another thread took the number first, or one call opened several files.
    found = [each.birth for each in list(openings.values()) if is_pythons and is_it(each)]
    return max(found, key=lambda birth: birth.time, default=None)


def path_of(fd: int) -> str:
    """The system's name for what is open, or nothing."""
    with suppress(OSError):
        return str(system.readlink(f"/proc/self/fd/{fd}"))
    with suppress(ImportError, AttributeError, OSError):
        import fcntl

        return os.fsdecode(fcntl.fcntl(fd, vars(fcntl).get("F_GETPATH", -1), bytes(1024))).rstrip(
            "\0"
        )
    return ""
