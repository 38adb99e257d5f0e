"""An object to isolate. Workers import this module, so it imports little.

A test and a worker meet through files: the worker makes one to say where it is, and waits for one.
"""

import ctypes
import os
import sys
import time
from pathlib import Path

import lifeguard


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.001)


def crash():
    if sys.platform == "win32":  # ctypes turns an access violation into an exception there
        os.abort()
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def hold_the_gil():
    if sys.platform == "win32":
        ctypes.PyDLL("kernel32").Sleep(1_000_000)
    while True:
        ctypes.PyDLL(None).sleep(1000)


class Engine:
    label = "engine"

    def __init__(self, closed=None):
        self.calls, self.events, self._closed = 0, [], closed
        self._handle = lifeguard.Handle(1, None, name="inner")

    @property
    def pid(self):
        return os.getpid()

    def echo(self, value=None):
        self.calls += 1
        return value

    def do(self, function, *args):
        return function(*args)

    def crash(self):
        crash()

    def stick(self, begun):
        Path(begun).touch()
        hold_the_gil()

    def pause(self, begun, go):
        """It takes no notice of a stop."""
        Path(begun).touch()
        wait_for(go)
        return "late"

    def work(self, begun):
        """It runs until it is stopped."""
        lease = self._handle.lease(on_cancel=lambda: None)
        with lease:
            Path(begun).touch()
            while not lease.cancelled:
                time.sleep(0.001)
        self.events.append("stopped")

    def note(self, event):
        self.events.append(event)

    def count(self, n):
        try:
            for i in range(n):
                self.events.append(i)
                yield i
            return "done"
        finally:
            self.events.append("finally")

    async def acount(self, n):
        try:
            for i in range(n):
                yield await self.aecho(i)
        finally:
            self.events.append(await self.aecho("finally"))

    async def aecho(self, value):
        import asyncio

        await asyncio.sleep(0)
        return value

    async def apause(self, begun, go):
        return self.pause(begun, go)

    def close(self):
        if self._closed is not None:
            with open(self._closed, "a") as file:
                file.write("closed\n")
