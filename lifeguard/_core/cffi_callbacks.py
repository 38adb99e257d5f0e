"""Making a cffi function pointer that any thread may call.

When a thread that C made calls a cffi callback, cffi makes it a thread state, and has some other
thread delete that after the first has ended. On free-threaded Python this corrupts the heap. ctypes
makes and deletes a state around each call, and cffi uses one that it finds. So there C is given a
ctypes callback, which passes the same machine words on to cffi's.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

from . import cffi_objects

_FLOATS = {"float": ctypes.c_float, "double": ctypes.c_double, "long double": ctypes.c_longdouble}
_SIGNED = {1: ctypes.c_int8, 2: ctypes.c_int16, 4: ctypes.c_int32, 8: ctypes.c_int64}
_UNSIGNED = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32, 8: ctypes.c_uint64}


def make(ctype: Any, error: object, report: Callable[[Any], None], target: Any) -> Any:
    import sysconfig  # slow to import

    ffi = cffi_objects.backend().FFI()
    pointer = ffi.callback(ctype, target, error, lambda _kind, raised, _: report(raised))
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        return pointer
    prototype = ctypes.CFUNCTYPE(*[_word(ffi, each) for each in (ctype.result, *ctype.args)])
    front = prototype(prototype(int(ffi.cast("uintptr_t", pointer))))
    address = ctypes.c_void_p.from_buffer_copy(front).value
    return ffi.gc(ffi.cast(ctype, address), partial(_keep, pointer, front))


def _keep(*_objects: object) -> None:
    """A destructor that only holds what the pointer leads to."""


def _word(ffi: Any, ctype: Any) -> Any:
    """The ctypes type that is passed in the same way."""
    if ctype.kind == "void":
        return None
    if ctype.kind in ("pointer", "function"):
        return ctypes.c_void_p
    if ctype.cname in _FLOATS:
        return _FLOATS[ctype.cname]
    if ctype.kind in ("primitive", "enum") and "complex" not in ctype.cname.lower():
        is_signed = int(ffi.cast(ctype, -1)) < 0
        return (_SIGNED if is_signed else _UNSIGNED)[ffi.sizeof(ctype)]
    raise TypeError(
        f"on free-threaded Python, a cffi callback that passes a {ctype.cname} by value can "
        "corrupt the heap; use a ctypes prototype"
    )
