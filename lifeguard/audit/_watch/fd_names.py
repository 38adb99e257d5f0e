"""What a file descriptor is open on, and which object stands for it."""

import io
import os
import socket
import stat
from contextlib import suppress
from types import MethodDescriptorType
from typing import Any

from .fd_births import path_of
from .proc import system

_Socket = socket.SocketType  # the C class, which no wrapper of ours sees


def name_of(fd: int) -> str:
    """A path, an address or a type. Raises OSError if it is closed."""
    mode = system.fstat(fd).st_mode
    if stat.S_ISSOCK(mode):
        return _address(fd)
    path = path_of(fd)
    if stat.S_ISFIFO(mode) and not os.path.isabs(path):
        return "pipe"
    return path if os.path.isabs(path) else path.removeprefix("anon_inode:").strip("[]") or "file"


def _address(fd: int) -> str:
    is_blocking = system.get_blocking(fd)
    borrowed = _Socket(-1, -1, -1, fd)
    if borrowed.gettimeout() is not None:  # the default timeout has made it non-blocking
        system.set_blocking(fd, is_blocking)
    try:
        is_stream = borrowed.type == socket.SOCK_STREAM
        is_internet = borrowed.family in (socket.AF_INET, socket.AF_INET6)
        is_unix = borrowed.family == getattr(socket, "AF_UNIX", None)
        protocol = ("tcp " if is_stream else "udp ") if is_internet else "unix " * is_unix
        ends = []
        for end in borrowed.getsockname, borrowed.getpeername:
            with suppress(OSError):
                ends.append(_text(end()))
        return f"{protocol}socket {' -> '.join(filter(None, ends))}".strip()
    finally:
        borrowed.detach()


def _text(address: Any) -> str:
    if not isinstance(address, tuple):
        return os.fsdecode(address)
    host, port = str(address[0]), address[1]
    return "" if not port else f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def fd_of(value: object) -> int | None:
    """Only a `fileno` written in C is asked: others may do anything, such as make a file."""
    cls = type(value)
    method = getattr(cls, "fileno", None)
    if cls.__module__ != "multiprocessing.connection":
        is_layer = issubclass(cls, io.IOBase) and not issubclass(cls, io.FileIO)
        if is_layer or not isinstance(method, MethodDescriptorType):
            return None
    with suppress(Exception):
        return fd if method and isinstance(fd := method(value), int) and fd >= 0 else None
    return None
