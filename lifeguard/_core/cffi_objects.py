"""Recognising cffi's objects without importing cffi, which the user may not have."""

import sys
from typing import Any


def backend() -> Any:
    """cffi's compiled module. It is loaded if any of the functions below has returned true."""
    return sys.modules["_cffi_backend"]


def is_data(obj: object) -> bool:
    return type(obj).__module__ == "_cffi_backend" and isinstance(obj, backend().FFI.CData)


def is_type(obj: object) -> bool:
    return type(obj).__module__ == "_cffi_backend" and isinstance(obj, backend().FFI.CType)


def library_name(obj: object) -> str | None:
    """The name of what `ffi.dlopen` returned, or of a compiled module's `lib`. Otherwise None."""
    kind = type(obj)
    if kind.__module__ == "cffi.api" and kind.__name__.startswith("FFILibrary"):
        return kind.__name__.removeprefix("FFILibrary_")
    if kind.__module__ == "_cffi_backend" and isinstance(obj, backend().Lib):
        return repr(obj).removeprefix("<Lib object for '").removesuffix("'>")
    return None
