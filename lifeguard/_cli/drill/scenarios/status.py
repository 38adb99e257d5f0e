"""The program frees its TF_Status, and later the collector finalizes a TensorFlow session.

A finalizer that was given that status writes to freed memory. If it does not crash, it wipes the
error in whichever status has taken the address.
"""

import ctypes
import gc
import weakref
from collections.abc import Callable
from typing import Any

from ..stage import Stage

_ROUNDS = 10
_BYSTANDERS = 8  # statuses that hold an error which nobody has read yet


class _Holder:
    """Part of a cycle, so that its session goes when the collector says."""

    def __init__(self) -> None:
        self.cycle = self
        self.session: Any = None


def unguarded(stage: Stage) -> None:
    api = _load(stage)

    def open_session(holder: _Holder, status: int) -> None:
        holder.session = api.TF_NewSession(api.TF_NewGraph(), api.TF_NewSessionOptions(), status)
        weakref.finalize(holder, api.TF_DeleteSession, holder.session, status)

    _play(stage, api, open_session)


def guarded(stage: Stage) -> None:
    api = _load(stage)
    from lifeguard.tf import Session

    def open_session(holder: _Holder, status: int) -> None:
        holder.session = Session.from_graph_def(b"\x22\x00")  # no nodes, and no versions

    _play(stage, api, open_session)


def _load(stage: Stage) -> Any:
    try:
        from lifeguard.tf._api import load

        return load()
    except ImportError:
        stage.end("skipped", "needs TensorFlow (the tf extra)")


def _play(stage: Stage, api: Any, open_session: Callable[[_Holder, int], None]) -> None:
    set_status = api.TF_SetStatus
    set_status.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p
    for _ in range(_ROUNDS):
        shared, holder = api.TF_NewStatus(), _Holder()
        open_session(holder, shared)
        stage.arm()
        api.TF_DeleteStatus(shared)
        bystanders = [api.TF_NewStatus() for _ in range(_BYSTANDERS)]
        for status in bystanders:
            set_status(status, 2, b"not read yet")
        del holder
        gc.collect()
        if not all(map(api.TF_GetCode, bystanders)):
            stage.end("corrupted", "another call's error was wiped")
        for status in bystanders:
            api.TF_DeleteStatus(status)
