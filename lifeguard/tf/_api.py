"""TensorFlow's C API: the library in the wheel, its functions, and its statuses.

The library is a plain CDLL and no handle, because there is nothing to give back: its thread pools
cannot be stopped, so unloading it crashes the process.
"""

import ctypes
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import lifeguard

CANCELLED = 1
INVALID_ARGUMENT = 3
DEADLINE_EXCEEDED = 4
OUT_OF_RANGE = 11
DATA_LOSS = 15

_CODES = {
    CANCELLED: "CANCELLED",
    2: "UNKNOWN",
    INVALID_ARGUMENT: "INVALID_ARGUMENT",
    DEADLINE_EXCEEDED: "DEADLINE_EXCEEDED",
    5: "NOT_FOUND",
    6: "ALREADY_EXISTS",
    7: "PERMISSION_DENIED",
    8: "RESOURCE_EXHAUSTED",
    9: "FAILED_PRECONDITION",
    10: "ABORTED",
    OUT_OF_RANGE: "OUT_OF_RANGE",
    12: "UNIMPLEMENTED",
    13: "INTERNAL",
    14: "UNAVAILABLE",
    DATA_LOSS: "DATA_LOSS",
    16: "UNAUTHENTICATED",
}


class TensorFlowError(lifeguard.LifeguardError):
    """A failure that TensorFlow reported. `code` is its TF_Code, and `message` its own text."""

    __module__ = "lifeguard.tf"
    _cause: str | None = None  # the likely one, in our words

    def __init__(self, code: int, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        text = f"{_CODES.get(self.code, self.code)}: {self.message}"
        return text if self._cause is None else f"{self._cause}. {text}"


class Output(ctypes.Structure):
    """TF_Output: one result of an operation."""

    _fields_ = (("operation", c_void_p), ("index", c_int))


class Buffer(ctypes.Structure):
    """TF_Buffer."""

    _fields_ = (("data", c_void_p), ("length", c_size_t), ("deallocator", c_void_p))


_P = c_void_p

# name: (result, *arguments)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "TF_NewStatus": (_P,),
    "TF_DeleteStatus": (None, _P),
    "TF_GetCode": (c_int, _P),
    "TF_Message": (c_char_p, _P),
    "TF_NewBuffer": (_P,),
    "TF_DeleteBuffer": (None, _P),
    "TF_NewGraph": (_P,),
    "TF_DeleteGraph": (None, _P),
    "TF_NewImportGraphDefOptions": (_P,),
    "TF_DeleteImportGraphDefOptions": (None, _P),
    "TF_GraphImportGraphDef": (None, _P, _P, _P, _P),
    "TF_GraphOperationByName": (_P, _P, c_char_p),
    "TF_GraphGetTensorNumDims": (c_int, _P, Output, _P),
    "TF_GraphGetTensorShape": (None, _P, Output, POINTER(c_int64), c_int, _P),
    "TF_OperationNumOutputs": (c_int, _P),
    "TF_OperationOutputType": (c_int, Output),
    "TF_NewSessionOptions": (_P,),
    "TF_DeleteSessionOptions": (None, _P),
    "TF_NewSession": (_P, _P, _P, _P),
    "TF_LoadSessionFromSavedModel": (_P, _P, _P, c_char_p, POINTER(c_char_p), c_int, _P, _P, _P),
    "TF_SessionRun": (None, _P, _P, _P, _P, c_int, _P, _P, c_int, _P, c_int, _P, _P),
    "TF_CloseSession": (None, _P, _P),
    "TF_DeleteSession": (None, _P, _P),
    "TF_AllocateTensor": (_P, c_int, POINTER(c_int64), c_int, c_size_t),
    "TF_TensorFromProto": (None, _P, _P, _P),
    "TF_DeleteTensor": (None, _P),
    "TF_TensorType": (c_int, _P),
    "TF_NumDims": (c_int, _P),
    "TF_Dim": (c_int64, _P, c_int),
    "TF_TensorData": (_P, _P),
    "TF_StringGetDataPointer": (_P, _P),
    "TF_StringGetSize": (c_size_t, _P),
}


class Api(ctypes.CDLL):
    """The library, with its functions declared."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), getattr(os, "RTLD_NODELETE", 0))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self, name)
            function.restype, function.argtypes = result, arguments
        self.status = lifeguard.StatusKind(self.TF_NewStatus, self.TF_DeleteStatus, self._check)

    def _check(self, status: int) -> None:
        if code := self.TF_GetCode(status):
            raise TensorFlowError(code, self.TF_Message(status).decode(errors="replace"))


def lend(data: bytes) -> Buffer:
    """A TF_Buffer for C to read during one call. It keeps `data` alive."""
    return Buffer(ctypes.cast(c_char_p(data), c_void_p), len(data))


@contextmanager
def held(value: Any, delete: Callable[[Any], object], name: str) -> Iterator[Any]:
    """Hold an object that lives for part of one call."""
    with lifeguard.Handle(value, delete, name=name) as handle, handle.lease():
        yield value


_loaded = False
_inherited = False


def load() -> Api:
    """Load the library, once for the process."""
    global _loaded
    if _inherited:
        raise lifeguard.ForkedError(
            "TensorFlow was loaded before this process forked, and would hang in it; "
            'load it only in the child, or start processes with "spawn"'
        )
    path = _find()
    _loaded = True
    return _open(path)


_open = functools.cache(Api)


def _find() -> Path:
    spec = importlib.util.find_spec("tensorflow")
    for folder in (spec and spec.submodule_search_locations) or ():
        for name in ("libtensorflow_cc.so.2", "libtensorflow_cc.2.dylib"):
            if (path := Path(folder, name)).exists():
                return path
    raise ImportError(
        "lifeguard.tf needs libtensorflow_cc from the tensorflow or tensorflow-cpu package; "
        "the extra named tf installs it"
    )


def _after_fork() -> None:
    global _inherited
    _inherited = _loaded or "tensorflow" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
