"""Objects that C may use for as long as the process lasts."""

import ctypes
from typing import TypeVar

T = TypeVar("T")


def immortal(obj: T) -> T:
    """Never free `obj`. A global would not do: the interpreter clears those as it ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(obj))
    return obj
