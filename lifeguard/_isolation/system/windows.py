"""Windows: events, a section of the paging file, and a job object."""

# ruff: noqa: E402
import sys

assert sys.platform == "win32"

import ctypes
import faulthandler
import msvcrt
import os
import subprocess
import weakref
from ctypes import POINTER, byref, c_size_t, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE
from math import ceil, inf
from typing import Any

from ..._platform.threads import start_dedicated
from .command import Command

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)


def _declare(name: str, result: Any, *arguments: Any) -> Any:
    """A function that returns zero when it fails."""

    def check(value: int | None, *_: object) -> Any:
        if not value:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function = _kernel[name]
    function.restype, function.argtypes, function.errcheck = result, arguments, check
    return function


_P, _OUT = c_void_p, POINTER(HANDLE)
_CloseHandle = _declare("CloseHandle", BOOL, HANDLE)
_CreateEvent = _declare("CreateEventW", HANDLE, _P, BOOL, BOOL, _P)
_ResetEvent = _declare("ResetEvent", BOOL, HANDLE)
_CreateFileMapping = _declare("CreateFileMappingW", HANDLE, HANDLE, _P, DWORD, DWORD, DWORD, _P)
_MapViewOfFile = _declare("MapViewOfFile", _P, HANDLE, DWORD, DWORD, DWORD, c_size_t)
_UnmapViewOfFile = _declare("UnmapViewOfFile", BOOL, _P)
_VirtualAlloc = _declare("VirtualAlloc", _P, _P, c_size_t, DWORD, DWORD)
_CreatePipe = _declare("CreatePipe", BOOL, _OUT, _OUT, _P, DWORD)
_SetNamedPipeHandleState = _declare("SetNamedPipeHandleState", BOOL, HANDLE, _P, _P, _P)
_CreateJobObject = _declare("CreateJobObjectW", HANDLE, _P, _P)
_SetJob = _declare("SetInformationJobObject", BOOL, HANDLE, ctypes.c_int, _P, DWORD)
_OpenProcess = _declare("OpenProcess", HANDLE, DWORD, BOOL, DWORD)
_TerminateJobObject = _declare("TerminateJobObject", BOOL, HANDLE, DWORD)

# With no check, which would be Python code that Ctrl-C could strike, or with another kind of
# result.
_SetEvent = ctypes.WINFUNCTYPE(BOOL, HANDLE)(("SetEvent", _kernel))
_Wait = ctypes.WINFUNCTYPE(DWORD, DWORD, _P, BOOL, DWORD)(("WaitForMultipleObjects", _kernel))
_Peek = ctypes.WINFUNCTYPE(BOOL, HANDLE, _P, DWORD, _P, _P, _P)(("PeekNamedPipe", _kernel))

_PAGE_READWRITE, _SEC_RESERVE, _FILE_MAP_WRITE = 0x4, 0x4000000, 0x2
_MEM_COMMIT, _MEM_RESET = 0x1000, 0x80000
_SYNCHRONIZE, _PIPE_NOWAIT = 0x100000, 0x1
_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE, _DIE_ON_UNHANDLED_EXCEPTION = 9, 0x2000, 0x400

_LONGEST_SLEEP = 3600.0  # seconds
_CAPACITY = 1 << 36  # a section cannot grow, so it is reserved at this size
_LOG = 1 << 16  # bytes


def _close_all(handles: list[int]) -> None:
    while handles:
        _CloseHandle(handles.pop())


class Bell:
    def __init__(self, numbers: list[int] | None = None) -> None:
        self.numbers = numbers or [_CreateEvent(None, True, False, None)]
        self.watched = self.numbers[0]

    def ring(self, receipts: list[int]) -> None:
        """Ring, and add to `receipts`. Ctrl-C cannot come between the two: it is one call of C."""
        receipts.extend(map(_SetEvent, self.numbers))

    def clear(self) -> None:
        _ResetEvent(self.numbers[0])

    def close(self) -> None:
        _close_all(self.numbers)


class Watch:
    def __init__(self, *watched: int) -> None:
        self._watched, self._array = watched, (HANDLE * len(watched))(*watched)

    def wait(self, seconds: float) -> dict[int, int]:
        """The first that is ready, as a key."""
        milliseconds = ceil(1000 * max(0.0, min(seconds, _LONGEST_SLEEP)))
        first = _Wait(len(self._watched), self._array, False, milliseconds)
        return dict.fromkeys(self._watched[first : first + 1], 1)


class Memory:
    def __init__(self, numbers: list[int] | None = None) -> None:
        protection, (high, low) = _PAGE_READWRITE | _SEC_RESERVE, divmod(_CAPACITY, 1 << 32)
        self.numbers = numbers or [_CreateFileMapping(-1, None, protection, high, low, None)]
        self._size = 0

    def map(self, size: int) -> memoryview:
        """At least the first `size` bytes. They stay mapped for as long as any view of them."""
        address = _MapViewOfFile(self.numbers[0], _FILE_MAP_WRITE, 0, 0, size)
        array = (ctypes.c_ubyte * size).from_address(address)
        weakref.finalize(array, _UnmapViewOfFile, address).atexit = False
        _VirtualAlloc(address, size, _MEM_COMMIT, _PAGE_READWRITE)
        self._size = max(self._size, size)
        return memoryview(array).cast("B")

    def discard(self, start: int) -> None:
        """Let the system have the pages from here on."""
        if self._size > start:
            whole: Any = self.map(self._size).obj
            end = ctypes.addressof(whole) + start
            _VirtualAlloc(end, self._size - start, _MEM_RESET, _PAGE_READWRITE)

    def close(self) -> None:
        _close_all(self.numbers)


class Process:
    """The worker is in a job, which Windows kills when our handle to it is closed.

    The worker joins it by itself (`boot.py`), and so dies even if its owner does meanwhile.
    """

    def __init__(self, command: Command, inherited: list[list[int]]) -> None:
        self._handles: list[int] = []
        try:
            self._job = self._keep(_CreateJobObject(None, None))
            limits = (DWORD * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
            limits[4] = _KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION
            _SetJob(self._job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
            self._asking = self._keep(_CreateEvent(None, True, False, None))
            ends = HANDLE(), HANDLE()
            _CreatePipe(*map(byref, ends), None, _LOG)
            self._log, log = (self._keep(end.value or 0) for end in ends)
            _SetNamedPipeHandleState(log, byref(DWORD(_PIPE_NOWAIT)), None, None)
            self._child = _spawn(command, [[self._job], [log, self._asking], *inherited])
            self.watched = self._keep(_OpenProcess(_SYNCHRONIZE, False, self._child.pid))
        except BaseException:
            self.close()
            raise

    def _keep(self, handle: int) -> int:
        self._handles.append(handle)
        return handle

    def kill(self) -> None:
        self._child.kill()

    def ask_for_stack(self) -> None:
        """Have the worker write its stack and die. It needs the GIL for that."""
        _SetEvent(self._asking)

    def finish(self, worker: int) -> tuple[int, bytes]:
        """Once `watched` is ready: the worker's status, as `subprocess` gives it, and its log."""
        status = self._child.wait()
        _TerminateJobObject(self._job, 1)
        text, size = ctypes.create_string_buffer(_LOG), DWORD()
        _Peek(self._log, text, _LOG, byref(size), None, None)
        return status, text.raw[: size.value]

    def close(self) -> None:
        _close_all(self._handles)


def _spawn(command: Command, numbers: list[list[int]]) -> "subprocess.Popen[bytes]":
    """In a process group of its own, where the console's Ctrl-C does not reach it."""
    handles = [handle for group in numbers for handle in group]
    try:
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        return subprocess.Popen(
            command.arguments(numbers),
            env=command.environment,
            stdin=subprocess.DEVNULL,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
        )
    finally:
        for handle in handles:
            os.set_handle_inheritable(handle, False)


def dump_stack_when_asked(numbers: list[int]) -> int:
    """In a worker. Returns the descriptor of its log."""
    log, asking = msvcrt.open_osfhandle(numbers[0], os.O_WRONLY | os.O_NOINHERIT), numbers[1]

    def listen() -> None:
        while not Watch(asking).wait(inf):
            pass
        faulthandler.dump_traceback(log)
        os._exit(1)

    start_dedicated(listen, "lifeguard")
    return log
