"""OrtValues that point into memory which they do not own.

A value made from an array borrows it, and only the Python wrapper refers to that array. Every other
value that ONNX Runtime derives from it, and every array from its `numpy()`, can outlive the memory.
"""

import ctypes
from typing import Any

import numpy as np
from onnxruntime import OrtValue

_PARTS = "_ortvalue", "_numpy_obj", "_session"


def bare(value: Any, kind: type = OrtValue) -> Any:
    """The same value and its memory, without the attributes that a user has put on it.

    What we hold is out of the collector's sight, so such an attribute could close a cycle for ever.
    """
    if not isinstance(value, OrtValue):
        return value
    twin: Any = object.__new__(kind)
    vars(twin).update((name, part) for name, part in vars(value).items() if name in _PARTS)
    return twin


def owned(native: Any) -> Any:
    """Copy a native value, if it is of a kind that can borrow an array."""
    if not (native.has_value() and native.is_tensor()) or native.data_type() == "tensor(string)":
        return native
    if native.device_name().lower() != "cpu":
        return native
    copy = OrtValue.ortvalue_from_shape_and_type(native.shape(), native.element_type())
    size = getattr(native, "tensor_size_in_bytes", lambda: native.numpy().nbytes)()
    if size:
        ctypes.memmove(copy.data_ptr(), native.data_ptr(), size)
    return copy._ortvalue


class Borrower(OrtValue):  # type: ignore[misc]
    """A value whose arrays keep its memory alive."""

    def numpy(self) -> Any:
        array = super().numpy()
        return array if array.dtype.hasobject else np.asarray(_View(array, self))


class _View:
    def __init__(self, array: Any, value: Borrower) -> None:
        self.__array_interface__ = array.__array_interface__
        self._owners = array, value
