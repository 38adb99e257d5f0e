"""Native sessions, which go with their last reference, wherever that is.

One that `set_providers` has replaced outlives its engine's interest in it, so what must follow its
end, or must prevent that end, is arranged here.
"""

import ctypes
import gc
import os
import weakref
from typing import Any

from onnxruntime import ExecutionMode

from lifeguard._loading.heap import Footprint
from lifeguard._platform.stdlib import has_gil

from .providers import accelerators

_footprints: dict[weakref.ref[Any], Footprint | None] = {}


def watch(native: Any, footprint: Footprint | None) -> None:
    """Give the session's memory back when it has gone."""
    _footprints.setdefault(weakref.ref(native, _gone), footprint)


def free(stock: Any, *, wait: bool) -> None:
    """Let go of a stock session's state, even if a debugger or profiler has kept a frame."""
    native = weakref.ref(stock._sess)
    footprint = _footprints.pop(native, None)  # Ctrl-C would be lost in a weak reference's callback
    vars(stock).clear()
    if not has_gil() and native() is not None:
        gc.collect()  # or it would be freed only when the thread that loaded it next runs
    if (survivor := native()) is not None:
        watch(survivor, footprint)
    elif footprint is not None:
        footprint.give_back(wait=wait)


def _gone(native: weakref.ref[Any], footprints: dict[Any, Any] = _footprints) -> None:
    if (footprint := footprints.pop(native, None)) is not None:
        footprint.give_back()


def is_parallel(options: Any) -> bool:
    """Whether runs hand their nodes to a pool. In sequential mode the caller does what is left."""
    parallel = options.execution_mode == ExecutionMode.ORT_PARALLEL
    # The global pool ignores the session's count of threads.
    return bool(parallel and (options.inter_op_num_threads != 1 or uses_global_pool(options)))


def uses_global_pool(options: Any) -> bool:
    return not getattr(options, "use_per_session_threads", True)


def unusable_after_fork(stock: Any) -> str | None:
    """Say why a forked child could not run this session as it is."""
    if is_parallel(stock._sess_options):
        return "in ORT_PARALLEL mode it would wait for threads that the fork left behind"
    if names := accelerators(stock._providers):
        return f"{names[0]} does not survive a fork"
    return None


def _keep_inherited() -> None:
    """Deleting a native session in a forked child crashes, as its threads are not there."""
    for native in list(_footprints):
        if (session := native()) is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited)
