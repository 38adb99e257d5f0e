"""Catching what a watched block leaks."""

import contextlib
import ctypes
import sys

import pytest

from lifeguard.audit import LeakError, no_leaks
from tests.audit.leaks import source
from tests.platforms import C_LIBRARY

libc = ctypes.CDLL(C_LIBRARY)
libc.malloc.restype = ctypes.c_void_p
libc.free.argtypes = [ctypes.c_void_p]
if sys.platform != "win32":
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


@contextlib.contextmanager
def leaks_of(*watch, **options):
    """Yields a list, which is then filled with the leaks. There must be some."""
    leaks = []
    with pytest.raises(LeakError) as caught, no_leaks(watch=watch, **options):
        yield leaks
    leaks += caught.value.leaks


def told(leaks):
    """The name of each, and the text of its line."""
    return [(leak.name, leak.where and source(leak.where)) for leak in leaks]
