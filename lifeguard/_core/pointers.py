"""C pointers as Python has them: refusing NULL, and never passing half of one."""

import ctypes
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from .._gate import gate
from .._platform.stdlib import CtypesFunction, CtypesPointer, kept_by_ctypes
from . import cffi_objects

T = TypeVar("T")

CTYPES_POINTERS = (CtypesPointer, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p)


def own_value(value: T) -> T:
    """Refuse a null value, and copy a ctypes pointer, whose storage the caller may reuse."""
    kind = type(value)
    if type(kind) is type and value is not None and kind.__module__ != "_cffi_backend":
        return value  # each ctypes class has a metaclass
    if isinstance(value, CTYPES_POINTERS):
        copy: Any = type(value).from_buffer_copy(value)
        if any(bytes(copy)):
            targets = kept_by_ctypes(value)
            copy._lifeguard_targets = dict(targets) if isinstance(targets, dict) else targets
            return copy  # type: ignore[no-any-return]
    elif value is not None and (not _is_pointer(value) or value):
        return value
    raise ValueError("a handle cannot hold None or a NULL pointer; did the C call fail?")


def _is_pointer(value: object) -> bool:
    if cffi_objects.is_data(value):
        return cffi_objects.backend().typeof(value).kind in ("pointer", "function")
    return isinstance(value, CtypesFunction)


def declared_arguments(function: Any) -> int:
    """How many of its first arguments a function takes whole. ctypes cuts the rest to a C int."""
    if type(function) is gate.Guard:
        return declared_arguments(function._function)
    if type(function) is partial:
        return declared_arguments(function.func) - len(function.args)
    return len(function.argtypes or ()) if isinstance(function, CtypesFunction) else sys.maxsize


def whole(value: object) -> object:
    """A value for an argument that has no declared type."""
    is_wide = isinstance(value, int) and not -(2**31) <= value < 2**31
    return ctypes.c_void_p(value) if is_wide else value  # type: ignore[arg-type]


def taking_whole(function: Callable[..., T], arguments: int = 1) -> Callable[..., T]:
    """The function, or a wrapper if it has not declared that many arguments."""
    return function if declared_arguments(function) >= arguments else partial(call_whole, function)


def call_whole(function: Callable[..., T], *args: object) -> T:
    return function(*whole_arguments(function, args))


def whole_arguments(function: object, args: tuple[object, ...]) -> list[object]:
    declared = max(0, declared_arguments(function))  # they may have been declared since
    return [*args[:declared], *map(whole, args[declared:])]
