"""Results that point into a proxied object's memory.

Each is made again over a `view`, so that the object's destructor waits for it.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Container
from contextlib import suppress
from typing import Any

from ..._core import cffi_objects
from ..._core.view import exporter_at
from ..._platform.stdlib import CtypesPointer

_BF_GETBUFFER = 1  # the number of a type's slot
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)
_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyBuffer_Release", ctypes.pythonapi))
_STRIDED_WITH_FORMAT = 0x1C
_PyBuffer = ctypes.c_void_p * 16  # larger than a Py_buffer, whose first field is the address

_CTYPES = (ctypes.Array, ctypes.Structure, ctypes.Union)


def is_buffer(kind: type) -> bool:
    return _get_slot(kind, _BF_GETBUFFER) is not None


def may_borrow(kind: type) -> bool:
    """Whether `guard` knows this type."""
    return kind is memoryview or issubclass(kind, _CTYPES) or _is_array(kind) or _is_cffi(kind)


def _is_cffi(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == ("_cffi_backend", "buffer")


def _is_array(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ()))


def guard(result: Any, handle: Any, proxied: Container[int]) -> Any:
    """`proxied` has the ids of the family's objects. The caller has a lease on `handle`."""
    if not _is_borrowed(result, proxied):
        return result
    if isinstance(result, _CTYPES):
        exporter = exporter_at(handle, ctypes.addressof(result), ctypes.sizeof(result), result)
        copy = type(result).from_buffer(exporter)
        getattr(copy, "__dict__", {}).update(getattr(result, "__dict__", {}))
        return copy
    if isinstance(result, memoryview):
        return _guard_memoryview(result, handle)
    if _is_cffi(type(result)):
        ffi = cffi_objects.backend().FFI()
        return ffi.buffer(ffi.from_buffer(_guard_memoryview(memoryview(result), handle)))
    exporter = exporter_at(handle, 0, 0, result)
    array = sys.modules["numpy"].asarray(_Described(result.__array_interface__, exporter))
    array = array.view(result.dtype, type(result))
    array.__array_finalize__(result)
    return array


class _Described:
    def __init__(self, interface: object, exporter: object) -> None:
        self.__array_interface__, self._exporter = interface, exporter


def _is_borrowed(memory: Any, proxied: Container[int]) -> bool:
    """Whether the memory belongs to no Python object, or to one that a close would empty."""
    while memory is not None and id(memory) not in proxied:
        if isinstance(memory, memoryview):
            memory = memory.obj
        elif _is_array(type(memory)):
            if memory.flags.owndata:
                return False
            memory = memory.base
        elif isinstance(memory, _CTYPES):
            if memory._b_needsfree_:
                return False
            memory = memory._b_base_
        elif isinstance(memory, CtypesPointer):  # the base of its `contents`, which C may own
            return True
        elif _is_array(type(getattr(memory, "base", None))):  # the wrapper that `as_strided` makes
            memory = memory.base
        else:
            return hasattr(memory, "close") or _is_cffi(type(memory))
    return True


def _guard_memoryview(memory: memoryview, handle: Any) -> memoryview:
    if not memory.nbytes:
        return memory
    info = _PyBuffer()
    _get_buffer(memory, info, _STRIDED_WITH_FORMAT)
    _release_buffer(info)
    if memory.c_contiguous:
        flat = memoryview(
            exporter_at(handle, info[0] or 0, memory.nbytes, memoryview(memory))
        ).cast("B")
        native = memory.format.lstrip("@=" + ("<" if sys.byteorder == "little" else ">"))
        with suppress(TypeError, ValueError):
            guarded = flat.cast(native, memory.shape or ())  # type: ignore[call-overload]
            return guarded.toreadonly() if memory.readonly else guarded  # type: ignore[no-any-return]
    raise TypeError(
        f"{handle.name!r} returned a buffer with gaps or of the format {memory.format!r}, which a "
        "proxy cannot guard; ask the object itself, inside `with proxy.handle.lease() as obj`"
    )
