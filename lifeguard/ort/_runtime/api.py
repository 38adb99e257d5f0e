"""The C API's function table, as ctypes functions that raise the stock package's errors."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_size_t, c_uint32, c_void_p
from typing import TYPE_CHECKING, Any, NoReturn

from onnxruntime.capi import onnxruntime_pybind11_state as stock

import lifeguard

from .library import PATH_TYPE, bundled_library
from .slots import API_VERSION, LATER, SLOTS

__all__ = ["Api", "bundled_library", "held", "result_of"]

_TYPES: dict[str, Any] = {
    "bool": ctypes.c_bool,
    "int": ctypes.c_int,
    "path": PATH_TYPE,
    "ptr": c_void_p,
    "size": c_size_t,
    "status": c_void_p,
    "text": c_char_p,
    "void": None,
}

# OrtErrorCode: its name, and the class that the stock package raises for it.
_ERRORS = {
    1: ("FAIL", stock.Fail),
    2: ("INVALID_ARGUMENT", stock.InvalidArgument),
    3: ("NO_SUCHFILE", stock.NoSuchFile),
    4: ("NO_MODEL", stock.NoModel),
    5: ("ENGINE_ERROR", stock.EngineError),
    6: ("RUNTIME_EXCEPTION", stock.RuntimeException),
    7: ("INVALID_PROTOBUF", stock.InvalidProtobuf),
    8: ("MODEL_LOADED", stock.ModelLoaded),
    9: ("NOT_IMPLEMENTED", stock.NotImplemented),
    10: ("INVALID_GRAPH", stock.InvalidGraph),
    11: ("EP_FAIL", stock.EPFail),
}


class _ApiBase(ctypes.Structure):
    _fields_ = (
        ("GetApi", CFUNCTYPE(POINTER(c_void_p), c_uint32)),
        ("GetVersionString", CFUNCTYPE(c_char_p)),
    )


class Api:
    """The functions in SLOTS, as attributes. `base` is what OrtGetApiBase() returned.

    One that this library is too old for is left out. Nothing here keeps the library loaded.
    """

    def __init__(self, base: int) -> None:
        entry = _ApiBase.from_address(base)
        self.address = base
        self.version: str = entry.GetVersionString().decode()
        # The version is read first because a refusal by GetApi also prints to stderr.
        self.release = tuple(map(int, self.version.split(".")[:2]))
        versions = [each for each in (API_VERSION, *LATER.values()) if self.release >= (1, each)]
        table = versions and entry.GetApi(max(versions))
        if not table:
            raise RuntimeError(
                f"the library is ONNX Runtime {self.version}; Runtime needs version "
                f"{API_VERSION} of the C API, which came with 1.{API_VERSION}"
            )
        for name, (slot, result, arguments) in SLOTS.items():
            if LATER.get(name, API_VERSION) not in versions:
                continue
            prototype = CFUNCTYPE(_TYPES[result], *(_TYPES[each] for each in arguments.split()))
            function = prototype(table[slot])
            if result == "status":
                function.errcheck = self._check
            setattr(self, name, function)
        # Both belong to the library, and are never released.
        self.allocator: int = result_of(self.GetAllocatorWithDefaultOptions)
        self.cpu: int = result_of(self.AllocatorGetInfo, self.allocator)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Any]: ...

    def _check(self, result: Any, function: object, arguments: object) -> Any:
        """A call returns NULL for success, and else a status of its own to read and release."""
        if result is not None:
            self.fail(result)

    def fail(self, status: int) -> NoReturn:
        with held(status, self.ReleaseStatus, "OrtStatus"):
            code = self.GetErrorCode(status)
            message = self.GetErrorMessage(status).decode(errors="replace")
        name, error = _ERRORS.get(code, ("ERROR", stock.Fail))
        raise error(f"[ONNXRuntimeError] : {code} : {name} : {message}")


def result_of(function: Callable[..., Any], *arguments: object, kind: Any = c_void_p) -> Any:
    """Call a function whose last parameter receives the result, and return that."""
    out = kind()
    function(*arguments, byref(out))
    return out.value


@contextmanager
def held(value: Any, release: Callable[[Any], object], name: str) -> Iterator[Any]:
    """Hold an object that lives for part of one call.

    It has no edge to the session or the Env, which may be closing and would refuse one. The call's
    own lease outlasts it instead.
    """
    with lifeguard.Handle(value, release, name=name) as handle, handle.lease():
        yield value
