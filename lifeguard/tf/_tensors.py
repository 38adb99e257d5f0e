"""Between numpy arrays and TF_Tensor.

Data is copied both ways. TensorFlow may keep an input after the run, in a variable or a queue, and
would free borrowed memory by calling into Python from a thread of its own, even during the exit.
"""

import ctypes
from ctypes import c_int64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _protos
from ._api import Api, lend

Array = NDArray[Any]

_FLOAT = 1
_STRING = 7
_TSTRING_SIZE = 24  # sizeof(TF_TString)

# TF_DataType, for the types that numpy has.
DTYPES: dict[int, np.dtype[Any]] = {
    _FLOAT: np.dtype("float32"),
    2: np.dtype("float64"),
    3: np.dtype("int32"),
    4: np.dtype("uint8"),
    5: np.dtype("int16"),
    6: np.dtype("int8"),
    _STRING: np.dtype(object),
    8: np.dtype("complex64"),
    9: np.dtype("int64"),
    10: np.dtype("bool"),
    17: np.dtype("uint16"),
    18: np.dtype("complex128"),
    19: np.dtype("float16"),
    22: np.dtype("uint32"),
    23: np.dtype("uint64"),
}
_TYPES = {dtype: number for number, dtype in DTYPES.items()}


def copy_in(api: Api, name: str, array: Array, out: c_void_p) -> None:
    """Store in `out` a new tensor with the contents of `array`."""
    if array.dtype.kind in "OSTU":
        # Only a tensor that TensorFlow itself parsed owns its strings, and frees them when it goes.
        items = [_encode(name, item) for item in array.flat]
        proto = lend(_protos.string_tensor(_STRING, array.shape, items))
        out.value = api.TF_AllocateTensor(_FLOAT, (c_int64 * 1)(0), 1, 0)
        with api.status.checked() as status:
            api.TF_TensorFromProto(ctypes.byref(proto), out, status)
        return
    dtype = array.dtype.newbyteorder("=")
    if dtype not in _TYPES:
        raise TypeError(f"input {name!r} has dtype {array.dtype}, which lifeguard.tf cannot pass")
    array = np.asarray(array, dtype, order="C")
    shape = (c_int64 * array.ndim)(*array.shape)
    out.value = api.TF_AllocateTensor(_TYPES[dtype], shape, array.ndim, array.nbytes)
    if array.size:
        if not (data := out.value and api.TF_TensorData(out)):
            raise MemoryError(f"TensorFlow could not allocate {array.nbytes} bytes for {name!r}")
        ctypes.memmove(data, array.ctypes.data, array.nbytes)


def _encode(name: str, item: object) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, bytes):
        return bytes(item)
    raise TypeError(f"input {name!r} holds a {type(item).__name__}; expected str or bytes")


def copy_out(api: Api, tensor: c_void_p) -> Array:
    """Copy a tensor into memory of numpy's. Strings are bytes, as in TensorFlow."""
    number = api.TF_TensorType(tensor)
    shape = [api.TF_Dim(tensor, axis) for axis in range(api.TF_NumDims(tensor))]
    array = np.empty(shape, DTYPES[number])
    if not array.size:
        return array
    data = api.TF_TensorData(tensor)
    if number != _STRING:
        ctypes.memmove(array.ctypes.data, data, array.nbytes)
        return array
    flat = array.reshape(-1)
    for index in range(array.size):
        item = data + index * _TSTRING_SIZE
        flat[index] = ctypes.string_at(
            api.TF_StringGetDataPointer(item), api.TF_StringGetSize(item)
        )
    return array
