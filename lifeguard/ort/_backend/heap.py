"""Giving a closed model's memory back to the operating system.

glibc keeps what is freed below the top of its heap, which after a model is most of that model.
Trimming walks the whole heap, so it is not worth doing for a small one.
"""

import _thread
import ctypes
import sys
from contextlib import suppress
from functools import partial

from lifeguard import exiting

_WORTHWHILE = 4 << 20  # bytes of model

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_after(model_size: int, *, wait: bool) -> None:
    if _malloc_trim is None or model_size < _WORTHWHILE or exiting():
        return
    trim = partial(_malloc_trim, ctypes.c_size_t(0))
    if not wait:
        with suppress(RuntimeError):  # no thread can start
            _thread.start_new_thread(trim, ())  # Thread.start() waits, which a collector must not
            return
    trim()
