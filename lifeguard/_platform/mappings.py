"""The operating system's loader: the only part of `Library` that differs between platforms.

`file_of(library)` identifies a loaded library's file, or is None where mappings cannot be told, as
on macOS. Such a library is never unloaded. `is_mapped(file)` must have no side effect.
`unload(handle)` gives back one reference.
"""

import ctypes
import os
import sys
from typing import TypeAlias

from . import os_threads

File: TypeAlias = str | tuple[bytes, bytes]  # a path, or a device and an inode

if sys.platform == "win32":
    from ctypes.wintypes import DWORD, HMODULE, LPCWSTR, LPWSTR

    _LONGEST_PATH = 32768

    _kernel = ctypes.WinDLL("kernel32")  # our own, as its functions are given types
    _kernel.GetModuleFileNameW.argtypes = HMODULE, LPWSTR, DWORD
    _kernel.GetModuleHandleW.argtypes, _kernel.GetModuleHandleW.restype = (LPCWSTR,), HMODULE
    _kernel.FreeLibrary.argtypes = (HMODULE,)

    def file_of(library: ctypes.CDLL) -> File | None:
        buffer = ctypes.create_unicode_buffer(_LONGEST_PATH)
        if not _kernel.GetModuleFileNameW(library._handle, buffer, _LONGEST_PATH):
            return None
        # To a name with no extension the loader adds ".dll", unless it ends with a dot.
        return buffer.value if "." in os.path.basename(buffer.value) else f"{buffer.value}."

    def is_mapped(file: File) -> bool:
        return _kernel.GetModuleHandleW(file) is not None  # this takes no reference

    def unload(handle: int) -> None:
        _kernel.FreeLibrary(handle)

else:
    _RTLD_DI_LINKMAP = 2

    class _LinkMap(ctypes.Structure):
        _fields_ = (
            ("address", ctypes.c_size_t),
            ("name", ctypes.c_char_p),
            ("dynamic", ctypes.c_size_t),
        )

    def file_of(library: ctypes.CDLL) -> File | None:
        if not os_threads.CAN_TELL:
            return None
        link, handle = ctypes.POINTER(_LinkMap)(), ctypes.c_void_p(library._handle)
        dlinfo = getattr(ctypes.CDLL(None), "dlinfo", None)
        if not dlinfo or dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link)):
            return None
        return next((file for span, file in _mappings() if link.contents.dynamic in span), None)

    def is_mapped(file: File) -> bool:
        return any(other == file for _, other in _mappings())

    def unload(handle: int) -> None:
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle))

    def _mappings() -> list[tuple[range, File]]:
        """Each mapping's addresses, and its file's device and inode.

        Asking the loader instead (RTLD_NOLOAD) can unmap libraries as a side effect.
        """
        with open("/proc/self/maps", "rb") as maps:
            rows = [line.split() for line in maps]
        return [
            (range(*(int(end, 16) for end in row[0].split(b"-"))), (row[3], row[4])) for row in rows
        ]
