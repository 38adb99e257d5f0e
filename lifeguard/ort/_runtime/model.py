"""Loading a model into an OrtSession, and reading what it takes and gives."""

import ctypes
from collections.abc import Mapping
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .api import Api, held, result_of
from .library import native_path
from .tensors import DTYPES, dimensions

_TENSOR = 1
_OTHER_KINDS = {2: "sequence", 3: "map", 4: "opaque", 5: "sparse_tensor", 6: "optional"}
_ELEMENT_NAMES = {
    **{element: dtype.name for element, dtype in DTYPES.items()},
    1: "float",
    8: "string",
    11: "double",
    16: "bfloat16",
}


@dataclass(frozen=True)
class Options:
    """Settings of a session, named as in the stock SessionOptions."""

    graph_optimization_level: int = 99
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    log_severity_level: int = 2
    config: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Argument:
    """An input or output of a model, with the attributes of the stock NodeArg."""

    name: str
    type: str
    shape: list[int | str | None]
    dtype: np.dtype[Any] | None  # None for a type that numpy lacks


def create_session(
    api: Api,
    env: int,
    model: str | bytes,
    options: Options,
    out: c_void_p,
    native: c_void_p | None = None,
) -> None:
    """Load a path or a serialised model into `out`, as a session on the Env's thread pool.

    The caller has `out` beforehand, because Ctrl-C arrives just as a long load returns. To be able
    to `cancel_load`, it also passes `native`, which gets the OrtSessionOptions, and releases those.
    """
    if native is None:
        own = c_void_p()
        with held(byref(own), lambda _: api.ReleaseSessionOptions(own), "OrtSessionOptions"):
            return create_session(api, env, model, options, out, own)
    api.CreateSessionOptions(byref(native))
    api.DisablePerSessionThreads(native)
    api.SetSessionGraphOptimizationLevel(native, options.graph_optimization_level)
    api.SetSessionLogSeverityLevel(native, options.log_severity_level)
    if not options.enable_cpu_mem_arena:
        api.DisableCpuMemArena(native)
    if not options.enable_mem_pattern:
        api.DisableMemPattern(native)
    for key, value in options.config.items():
        api.AddSessionConfigEntry(native, key.encode(), value.encode())
    if isinstance(model, bytes):
        api.CreateSessionFromArray(env, model, len(model), native, byref(out))
    else:
        api.CreateSession(env, native_path(model), native, byref(out))


def cancel_load(api: Api, native: c_void_p) -> None:
    """Make a load fail at its next step, if it has begun and the library can do that."""
    if native and hasattr(api, "SessionOptionsSetLoadCancellationFlag"):
        api.SessionOptionsSetLoadCancellationFlag(native, True)


def arguments(api: Api, session: c_void_p, side: str) -> dict[str, Argument]:
    """Describe one side of a session: "Input", "Output" or "OverridableInitializer"."""
    get_count, get_name, get_type = (
        getattr(api, f"SessionGet{side}{part}") for part in ("Count", "Name", "TypeInfo")
    )
    found = {}
    for index in range(result_of(get_count, session, kind=c_size_t)):
        text = result_of(get_name, session, index, api.allocator)
        with held(text, lambda text: api.AllocatorFree(api.allocator, text), "name"):
            name = ctypes.string_at(text).decode(errors="replace")
        with held(result_of(get_type, session, index), api.ReleaseTypeInfo, "OrtTypeInfo") as info:
            found[name] = _describe(api, name, info)
    return found


def _describe(api: Api, name: str, type_info: int) -> Argument:
    kind = result_of(api.GetOnnxTypeFromTypeInfo, type_info, kind=c_int)
    if kind != _TENSOR:
        return Argument(name, _OTHER_KINDS.get(kind, "unknown"), [], None)
    info = result_of(api.CastTypeInfoToTensorInfo, type_info)
    element = result_of(api.GetTensorElementType, info, kind=c_int)
    sizes = dimensions(api, info)
    symbols = (c_char_p * len(sizes))()
    api.GetSymbolicDimensions(info, symbols, len(symbols))
    shape = [
        size if size >= 0 else symbol.decode(errors="replace") or None
        for size, symbol in zip(sizes, symbols, strict=True)
    ]
    element_name = _ELEMENT_NAMES.get(element, f"element type {element}")
    return Argument(name, f"tensor({element_name})", shape, DTYPES.get(element))
