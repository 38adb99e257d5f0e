"""Between numpy arrays and OrtValue tensors."""

import ctypes
import itertools
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .api import Api, result_of

Array = NDArray[Any]

STRING = 8

# ONNXTensorElementDataType, for the types that numpy has.
DTYPES: dict[int, np.dtype[Any]] = {
    1: np.dtype("float32"),
    2: np.dtype("uint8"),
    3: np.dtype("int8"),
    4: np.dtype("uint16"),
    5: np.dtype("int16"),
    6: np.dtype("int32"),
    7: np.dtype("int64"),
    STRING: np.dtype(object),
    9: np.dtype("bool"),
    10: np.dtype("float16"),
    11: np.dtype("float64"),
    12: np.dtype("uint32"),
    13: np.dtype("uint64"),
    14: np.dtype("complex64"),
    15: np.dtype("complex128"),
}
ELEMENTS = {dtype: element for element, dtype in DTYPES.items()}
NUMERIC = {dtype: element for dtype, element in ELEMENTS.items() if element != STRING}


def packed(name: str, array: Array) -> Array:
    """Lay `array` out as C needs it, copying only if it must. Strings become UTF-8 bytes."""
    if array.dtype in NUMERIC and array.flags.c_contiguous and array.flags.aligned:
        return array
    if array.dtype.kind in "OSTU":
        encoded = [_encode(name, item) for item in array.flat]
        return np.array(encoded, dtype=object).reshape(array.shape)
    dtype = array.dtype.newbyteorder("=")
    if dtype not in ELEMENTS:
        raise TypeError(
            f"input {name!r} has dtype {array.dtype}, which Runtime cannot pass to ONNX Runtime; "
            "lifeguard.ort.InferenceSession takes every type that the stock package does"
        )
    return np.array(array, dtype, order="C")


def _encode(name: str, item: object) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, bytes):
        return bytes(item)
    raise TypeError(f"input {name!r} holds a {type(item).__name__}; expected str or bytes")


def create_value(api: Api, array: Array, out: int) -> None:
    """Store at `out` a tensor of a packed array. Numbers are borrowed: keep `array` meanwhile."""
    element = ELEMENTS[array.dtype]
    shape = (c_int64 * array.ndim)(*array.shape)
    if element != STRING:
        api.CreateTensorWithDataAsOrtValue(
            api.cpu, array.ctypes.data, array.nbytes, shape, array.ndim, element, out
        )
        return
    api.CreateTensorAsOrtValue(api.allocator, shape, array.ndim, element, out)
    value = c_void_p.from_address(out)
    # One at a time, since FillStringTensor would stop each string at its first NUL.
    for index, item in enumerate(array.flat):
        buffer = result_of(api.GetResizedStringTensorElementBuffer, value, index, len(item))
        ctypes.memmove(buffer, item, len(item))


def dimensions(api: Api, info: int) -> list[int]:
    """The shape in an OrtTensorTypeAndShapeInfo. An unknown size is negative."""
    shape = (c_int64 * result_of(api.GetDimensionsCount, info, kind=c_size_t))()
    api.GetDimensions(info, shape, len(shape))
    return list(shape)


def copy_out(api: Api, value: int | None) -> Array:
    """Copy a tensor into memory of numpy's, which outlives the session and the library."""
    info = result_of(api.GetTensorTypeAndShape, value)
    try:
        element = result_of(api.GetTensorElementType, info, kind=c_int)
        array = np.empty(dimensions(api, info), DTYPES[element])
    finally:
        api.ReleaseTensorTypeAndShapeInfo(info)
    if not array.size:
        return array
    if element != STRING:
        ctypes.memmove(array.ctypes.data, result_of(api.GetTensorMutableData, value), array.nbytes)
        return array
    size = result_of(api.GetStringTensorDataLength, value, kind=c_size_t)
    buffer, starts = ctypes.create_string_buffer(size), (c_size_t * array.size)()
    api.GetStringTensorContent(value, buffer, size, starts, len(starts))
    data, flat = buffer.raw, array.reshape(-1)
    for index, (start, end) in enumerate(itertools.pairwise([*starts, size])):
        flat[index] = data[start:end].decode()
    return array
