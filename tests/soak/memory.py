"""Real memory that checks each use and each free against the promises.

The heap is poisoned (tests/children.py), so a block that has been freed no longer holds its serial.
"""

import ctypes
import faulthandler
import itertools
import os
import threading
import time
import traceback

import lifeguard
from lifeguard._platform.loops import on_event_loop
from lifeguard._platform.stdlib import has_gil
from tests.platforms import C_LIBRARY

_libc = ctypes.CDLL(C_LIBRARY)
_libc.malloc.restype, _libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
_libc.free.restype, _libc.free.argtypes = None, [ctypes.c_void_p]

_serials = itertools.count(1)

owed = {}  # each block that a handle has accepted, and has not yet freed
flaws = set()  # the controls: rules that the soak is to break itself


def fail(text, with_threads=False):
    """End the round at once, before the damage spreads."""
    os.write(2, f"FAULT: {text}\n{''.join(traceback.format_stack(limit=16)[:-1])}".encode())
    if with_threads:
        faulthandler.dump_traceback()
    os._exit(1)


class Turnstile:
    """A lock, and the threads that are inside what it guards."""

    def __init__(self, lock, places):
        self.lock, self._places, self._inside = lock, places, {}

    def pass_through(self, seconds):
        token = object()
        self._inside[token] = threading.get_ident()
        if len(set(self._inside.copy().values())) > self._places:
            fail("too many threads are inside a lock")
        time.sleep(seconds)
        del self._inside[token]


class Block:
    def __init__(self, kind, outlived_by=(), turnstile=None, off_loop=False):
        self.serial, self._pid = next(_serials), os.getpid()
        self.name = f"{kind} {self.serial}"
        self.outlived_by, self.turnstile, self._off_loop = outlived_by, turnstile, off_loop
        self._users, self._freed_by = set(), []
        self.address = _libc.malloc(64)
        ctypes.c_uint64.from_address(self.address).value = self.serial

    def check(self):
        if self._freed_by or ctypes.c_uint64.from_address(self.address).value != self.serial:
            fail(f"{self.name} was used after it was freed")
        self.check_what_outlives_it()

    def check_what_outlives_it(self):
        for other in self.outlived_by:
            if other._freed_by:
                fail(f"{other.name} was freed before {self.name}, which depends on it")

    def use(self, seconds=0.0, has_lock=True):
        token = object()
        self._users.add(token)
        self.check()
        self._spend(seconds, has_lock)
        self.check()
        self._users.remove(token)

    def _spend(self, seconds, has_lock=True):
        if has_lock and self.turnstile is not None:
            self.turnstile.pass_through(seconds)
        else:
            time.sleep(seconds)

    def steps(self):
        for _ in range(3):
            yield self.use()

    def interrupt(self):
        self.check()

    def close(self):
        token = object()
        self._freed_by.append(token)
        if self._freed_by[0] is not token:
            fail(f"{self.name} was freed twice")
        if self._pid != os.getpid():
            fail(f"{self.name} was freed by a forked child")
        if self._users:
            fail(f"{self.name} was freed during a call")
        if self._off_loop and on_event_loop():
            fail(f"{self.name} was freed on an event loop")
        self._spend(0)
        self.check_what_outlives_it()
        _libc.free(self.address)
        owed.pop(self.serial, None)


class Wrapper:
    """Another package's object. Dropping a proxy only lets go of it, so it has a finalizer."""

    is_ours = False

    def __init__(self, block):
        self._block = block

    def __getattr__(self, name):
        return getattr(self._block, name)

    def use(self, *args, **kwargs):
        return self._block.use(*args, **kwargs)

    def steps(self):
        return self._block.steps()

    def close(self):
        self._block.close()

    def __del__(self):
        if self.is_ours and not self._block._freed_by:
            if not has_gil():  # Python may leave this to the object's maker, even past a fork
                self._block._pid = os.getpid()
                self._block._off_loop, self._block.turnstile = False, None
            self._block.close()


def guard(block, as_proxy=False, **options):
    """Give a block to a handle. It is ours until that has worked, so it is owed only then."""
    if block.turnstile is not None and "no lock" not in flaws:
        options["lock"] = block.turnstile.lock
    if "no needs" in flaws:
        options.pop("needs", None)
    if as_proxy:
        wrapper = Wrapper(block)
        guarded = lifeguard.proxy(wrapper, cancel="interrupt", name=block.name, **options)
        wrapper.is_ours = True
    else:
        options["at_exit"] = "leak" if "no exit" in flaws else "destroy"
        guarded = lifeguard.Handle(
            block, Block.close, cancel=Block.interrupt, name=block.name, **options
        )
    owed[block.serial] = block.name
    if block._freed_by:  # its owner has been closed already
        owed.pop(block.serial, None)
    return guarded
