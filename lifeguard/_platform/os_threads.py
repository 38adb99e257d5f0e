"""Whether a thread is really gone, which each platform tells in its own way.

Before Python 3.13, `Thread.join` returns while the thread is still running its TLS destructors,
whose code may be in a library that is about to be unloaded. Linux's /proc tells the truth, and so
does a thread handle on Windows. Elsewhere `CAN_TELL` is false.

`current()` is this thread, or None where its end cannot be seen. `is_main()` is whether this thread
lasts as long as the process.
"""

import os
import sys
import threading
from dataclasses import dataclass, field

if sys.platform == "win32":
    import ctypes
    from ctypes.wintypes import BOOL, DWORD, HANDLE

    CAN_TELL = True
    _SYNCHRONIZE, _WAIT_OBJECT_0 = 0x00100000, 0

    _kernel = ctypes.WinDLL("kernel32")  # our own, as its functions are given types
    _kernel.OpenThread.argtypes, _kernel.OpenThread.restype = (DWORD, BOOL, DWORD), HANDLE
    _kernel.WaitForSingleObject.argtypes = HANDLE, DWORD
    _kernel.CloseHandle.argtypes = (HANDLE,)

    @dataclass(frozen=True)
    class OSThread:
        """A thread's id, and a handle that keeps the id from being reused."""

        id: int
        handle: int = field(compare=False)
        _close = _kernel.CloseHandle  # the module's names may be gone when this is needed

        def is_gone(self) -> bool:
            """The handle is signalled only after the thread has told each library of its end."""
            return bool(_kernel.WaitForSingleObject(self.handle, 0) == _WAIT_OBJECT_0)

        def __del__(self) -> None:
            self._close(self.handle)

    def current() -> OSThread | None:
        handle = _kernel.OpenThread(_SYNCHRONIZE, False, threading.get_native_id())
        return OSThread(threading.get_native_id(), handle) if handle else None

    def is_main() -> bool:
        return threading.get_native_id() == threading.main_thread().native_id

else:
    CAN_TELL = os.path.exists("/proc/thread-self/stat")

    @dataclass(frozen=True)
    class OSThread:
        """A thread's id and start time: ids are reused, but the pair is not."""

        directory: str
        started: str

        def is_gone(self) -> bool:
            try:
                return _started(self.directory) != self.started
            except (FileNotFoundError, ProcessLookupError):
                return True
            except OSError:  # out of file descriptors, say
                return not os.path.exists(self.directory)

    def current() -> OSThread | None:
        try:
            # Not `get_native_id`, which differs if /proc belongs to another PID namespace.
            directory = f"/proc/{os.readlink('/proc/thread-self')}"
            return OSThread(directory, _started(directory)) if CAN_TELL else None
        except OSError:
            return None

    def is_main() -> bool:
        return CAN_TELL and threading.get_native_id() == os.getpid()

    def _started(directory: str) -> str:
        with open(f"{directory}/stat", "rb", buffering=0) as stat:
            fields = stat.read().rpartition(b")")[2].split()
        return fields[19].decode() if fields else ""
