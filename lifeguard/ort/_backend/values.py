"""Inputs and outputs that have memory of their own.

An output points into its session's arena, and keeps all of that. One that is also an input points
into the caller's array, and does not keep it. A queued run reads its inputs after the caller has
gone on. A copy answers all three.

An OrtValue made from an array borrows it, and only the Python wrapper refers to that array. So
importing this module makes the arrays that such a wrapper gives out keep it.
"""

import copy
import ctypes
import functools
import hashlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnxruntime import OrtValue

_PARTS = "_ortvalue", "_numpy_obj", "_session"
_SCALARS = int, float, str, bytes

_constants: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()


def copied(value: Any) -> Any:
    """Copy a feed, a list of outputs, or one item of those. A device's memory is not copied."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) in (list, tuple):
        is_flat = value and isinstance(value[0], _SCALARS)
        return type(value)(value if is_flat else map(copied, value))
    if isinstance(value, Mapping):
        return {key: copied(item) for key, item in value.items()}
    if isinstance(value, OrtValue):
        native = owned(value._ortvalue)
        return value if native is value._ortvalue else OrtValue(native)
    if isinstance(value, bytearray) or hasattr(value, "__array__"):
        return copy.deepcopy(value)
    return value


def copied_feed(feed: Any) -> Any:
    """Copy the inputs of a queued run, wherever they are."""
    own = copied(feed)
    if isinstance(own, dict):
        for name, value in own.items():
            if isinstance(value, OrtValue) and _device_of(value._ortvalue) not in (None, "cpu"):
                own[name] = _copied_on_its_device(name, value)
    return own


def _copied_on_its_device(name: str, value: Any) -> Any:
    """By way of the CPU's memory, since not every onnxruntime can copy within a device."""
    device = value.device_name()
    problem = (
        f"input {name!r} is on {device} and could not be copied, so a queued run would read it "
        "later, when it may have changed. Pass an array, or call run(), if need be through "
        "lifeguard.acall() or lifeguard.submit()"
    )
    try:
        twin = OrtValue.ortvalue_from_numpy(value.numpy(), device, value.__dlpack_device__()[1])
    except Exception as error:
        raise TypeError(problem) from error
    if twin.element_type() != value.element_type():  # one that numpy lacks
        raise TypeError(problem)
    return twin


def _device_of(native: Any) -> str | None:
    """None unless it is a tensor of numbers, the only kind of value that can be refilled."""
    if not (native.has_value() and native.is_tensor()) or native.data_type() == "tensor(string)":
        return None
    return str(native.device_name()).lower()


def owned(native: Any) -> Any:
    """Copy a native value, if it is a tensor of numbers in the CPU's memory."""
    if _device_of(native) != "cpu":
        return native
    twin = OrtValue.ortvalue_from_shape_and_type(native.shape(), native.element_type())
    size = getattr(native, "tensor_size_in_bytes", lambda: native.numpy().nbytes)()
    if size:
        ctypes.memmove(twin.data_ptr(), native.data_ptr(), size)
    return twin._ortvalue


def constant(name: str, value: Any) -> Any:
    """A value over a private array. Equal values get the same, so sessions still share weights."""
    device = _device_of(value._ortvalue)
    if device is None:
        return value
    if device != "cpu":  # ONNX Runtime takes no initializer whose memory it has allocated itself
        raise TypeError(
            f"the initializer {name!r} is on {device}, where lifeguard cannot copy it, so the "
            "session would change whenever it does. Put it in the model, or give "
            "add_external_initializers() a value on the CPU"
        )
    lender = value._numpy_obj
    array = (lender if isinstance(lender, np.ndarray) else value.numpy()).copy()
    element = value.element_type()
    key = hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest(), element, array.shape
    return _constants.setdefault(key, OrtValue.ortvalue_from_numpy_with_onnx_type(array, element))


def bare(value: Any) -> Any:
    """The same value and its memory, without the attributes that a user has put on it.

    What we hold is out of the collector's sight, so such an attribute could close a cycle for ever.
    """
    if not isinstance(value, OrtValue):
        return value
    twin: Any = object.__new__(OrtValue)
    vars(twin).update((name, part) for name, part in vars(value).items() if name in _PARTS)
    return twin


class _View:
    def __init__(self, array: Any, lender: Any) -> None:
        self.__array_interface__ = array.__array_interface__
        self._owners = array, lender


def _keep_lender_in_arrays(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(stock)
    def numpy(value: Any) -> Any:
        array, lender = stock(value), getattr(value, "_numpy_obj", None)
        if lender is None or array.dtype.hasobject:
            return array
        return np.asarray(_View(array, lender))

    return numpy


def _keep_lender_in_capsules(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def dlpack(value: Any, **keywords: Any) -> Any:
        if getattr(value, "_numpy_obj", None) is None:
            return stock(value, **keywords)
        try:
            return value.numpy().__dlpack__()
        except (BufferError, RuntimeError):  # a type that numpy lacks
            return stock(copied(value), **keywords)

    return dlpack


OrtValue.numpy = _keep_lender_in_arrays(OrtValue.numpy)
if hasattr(OrtValue, "__dlpack__"):
    OrtValue.__dlpack__ = _keep_lender_in_capsules(OrtValue.__dlpack__)
