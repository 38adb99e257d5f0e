"""Reading Linux's /proc/self, with the functions of `os` as they are before a test mocks them."""

import os
from os import close, listdir, lseek
from os import open as _open
from os import read as _read

__all__ = ["listdir", "read", "read_memory"]


def read(name: str) -> bytes:
    fd = _open_unnoted(name)
    try:
        return b"".join(iter(lambda: _read(fd, 1 << 16), b""))
    finally:
        close(fd)


def read_memory(address: int, size: int) -> bytes:
    """Raises OSError where a pointer would crash."""
    fd = _open_unnoted("mem")
    try:
        lseek(fd, address, os.SEEK_SET)
        return _read(fd, size)
    finally:
        close(fd)


def _open_unnoted(name: str) -> int:
    return _open(OwnPath(f"/proc/self/{name}"), os.O_RDONLY)


class OwnPath(str):
    """The type by which the hook on `open` knows to take no note."""
