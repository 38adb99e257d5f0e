"""Native memory as a memoryview that cannot dangle.

Every slice, cast and array made from a memoryview refers to the object that exports the memory. So
the exporter holds a handle that needs the resource, and the destructor waits until it is dropped.
"""

import ctypes
import operator
import sys
from typing import Any, SupportsIndex

from . import cffi_objects
from .arguments import wrong_type
from .pointers import CTYPES_POINTERS

_BLOCKS = (ctypes.Array, ctypes.Structure, ctypes.Union)
_ADDRESSES = 256 ** ctypes.sizeof(ctypes.c_void_p)

_NOTHING = ctypes.c_ubyte()

OWN_VALUE = object()  # not None, which is how ctypes gives a NULL result


def view(handle: Any, nbytes: SupportsIndex, address: object, readonly: bool) -> memoryview:
    size = _integer(nbytes)
    if size is None:
        raise wrong_type("nbytes", "an integer", nbytes)
    if size < 0:
        raise ValueError(f"nbytes must be zero or more, not {size}")
    with handle._hold() as value:
        source = value if address is OWN_VALUE else address
        start = _start(handle.name, source, size, is_value=address is OWN_VALUE)
        exporter = exporter_at(handle, start, size, source)
    memory = memoryview(exporter).cast("B")
    return memory.toreadonly() if readonly else memory


def exporter_at(handle: Any, start: int, size: int, source: object) -> Any:
    """A ctypes array that the handle's destructor waits for. Call this under a lease."""
    exporter: Any = (ctypes.c_ubyte * size).from_address(start)
    exporter.source = source  # it may be what owns the memory
    exporter.dependant = handle._dependant()
    return exporter


def _start(name: str, source: object, size: int, *, is_value: bool) -> int:
    """The address that `source` stands for, if `size` bytes can be there."""
    found = None if is_value and source is None else _locate(source)
    if found is None:
        if is_value:
            kind = type(source).__name__
            raise TypeError(f"the value of {name!r} is a {kind}, not a pointer; pass address=")
        raise wrong_type("address", "an integer, or a ctypes or cffi pointer", source)
    start, extent = found
    if start == 0 and size == 0:  # many libraries allocate nothing for an empty buffer
        return ctypes.addressof(_NOTHING)
    if start == 0:
        raise ValueError(f"cannot view {name!r} at a NULL pointer")
    if start < 0 or start + size > _ADDRESSES or size > sys.maxsize:
        raise ValueError(f"cannot view {name!r}: {size} bytes at {start:#x} cannot be in memory")
    if extent is not None and size > extent:
        raise ValueError(f"cannot view {size} bytes of {name!r}: there are only {extent}")
    return start


def _locate(source: Any) -> tuple[int, int | None] | None:
    """An address, and the number of bytes there if the type tells. None if it is no pointer."""
    if source is None:
        return 0, None
    if isinstance(source, CTYPES_POINTERS):
        return ctypes.c_void_p.from_buffer_copy(source).value or 0, None
    if isinstance(source, _BLOCKS):
        return ctypes.addressof(source), ctypes.sizeof(source)
    if cffi_objects.is_data(source):
        cffi = cffi_objects.backend()
        kind = cffi.typeof(source).kind
        if kind not in ("pointer", "array"):
            return None
        start = int(cffi.cast(cffi.new_primitive_type("uintptr_t"), source))
        return start, cffi.sizeof(source) if kind == "array" else None
    number = _integer(source)
    return None if number is None else (number, None)


def _integer(number: object) -> int | None:
    is_integer = isinstance(number, SupportsIndex) and not isinstance(number, bool)
    return operator.index(number) if is_integer else None  # type: ignore[arg-type]
