"""Where the shared library is, and how it takes a path. Both differ between platforms."""

import ctypes
import os
from pathlib import Path
from typing import Any

from onnxruntime import capi

# ORTCHAR_T is wchar_t on Windows, and char elsewhere.
PATH_TYPE: Any = ctypes.c_wchar_p if os.name == "nt" else ctypes.c_char_p


def native_path(path: str) -> str | bytes:
    return path if os.name == "nt" else os.fsencode(path)


def bundled_library() -> Path:
    """Find the shared library in the onnxruntime wheel."""
    folder = Path(capi.__path__[0])
    for pattern in ("libonnxruntime.so*", "libonnxruntime.*dylib", "onnxruntime.dll"):
        for path in folder.glob(pattern):
            return path
    raise FileNotFoundError(
        f"{folder} holds no ONNX Runtime shared library; give Runtime the path of one"
    )
