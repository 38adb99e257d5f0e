"""Asking the operating system, and Linux's /proc, past whatever a test has mocked."""

import importlib
import os
from types import SimpleNamespace
from typing import Any

# The built-in functions behind `os`. A fake file system replaces `os` and its functions in the
# globals of every module, and our own wrappers replace some in `os`. Neither reaches in here.
system: Any = SimpleNamespace(**vars(importlib.import_module(os.name)))


def read(name: str, process: int | str = "self") -> bytes:
    fd = _open_unnoted(f"{process}/{name}")
    try:
        return b"".join(iter(lambda: system.read(fd, 1 << 16), b""))
    finally:
        system.close(fd)


def read_memory(address: int, size: int) -> bytes:
    """Raises OSError where a pointer would crash."""
    fd = _open_unnoted("self/mem")
    try:
        data: bytes = system.pread(fd, size, address)
        return data
    finally:
        system.close(fd)


def exists(path: str) -> bool:
    try:
        system.lstat(path)
    except (OSError, ValueError):
        return False
    return True


def _open_unnoted(name: str) -> int:
    fd: int = system.open(OwnPath(f"/proc/{name}"), system.O_RDONLY)
    return fd


class OwnPath(str):
    """The type by which the hooks on `open` know to take no note."""
