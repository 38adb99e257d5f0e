"""Giving a closed model's memory back to the operating system.

glibc keeps what is freed below the top of its heap, which after a model is most of that model.
Trimming walks the whole heap, so it is not worth doing for a small one.
"""

import ctypes
import sys

_WORTHWHILE = 4 << 20  # bytes of model

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_after(model_size: int) -> None:
    if _malloc_trim is not None and model_size >= _WORTHWHILE:
        _malloc_trim(ctypes.c_size_t(0))
