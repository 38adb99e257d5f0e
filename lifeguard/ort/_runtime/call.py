"""One call of Run: through ctypes, or for numeric arrays through _run.c if that is compiled."""

import ctypes
import functools
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from ctypes import addressof, c_char_p, c_void_p, sizeof
from typing import Any, TypeAlias

import numpy as np

from .api import Api
from .tensors import DTYPES, NUMERIC, Array, copy_out, create_value

# Takes the run's options, the outputs' names and the feed. Gives None for a feed that it declines.
FastRun: TypeAlias = Callable[[int, tuple[str, ...], dict[str, Any]], list[Array] | None]

_NATIVE_FUNCTIONS = (
    "CreateTensorWithDataAsOrtValue",
    "Run",
    "GetTensorTypeAndShape",
    "GetTensorElementType",
    "GetDimensionsCount",
    "GetDimensions",
    "GetTensorMutableData",
    "ReleaseTensorTypeAndShapeInfo",
    "ReleaseValue",
)
_POINTER = sizeof(c_void_p)

_compiled: Any = None
if os.environ.get("LIFEGUARD_PURE", "0") in ("", "0"):
    with suppress(ImportError):
        _compiled = importlib.import_module("._run", __package__).run


def fast_run(api: Api, session: c_void_p) -> FastRun:
    if _compiled is None:
        return _decline
    pointers = [ctypes.cast(getattr(api, name), c_void_p) for name in _NATIVE_FUNCTIONS]
    table = b"".join(map(bytes, pointers))
    from_numpy = np.ndarray, np.empty, NUMERIC, DTYPES, "dtype"
    return functools.partial(_compiled, table, api.cpu, api.fail, *from_numpy, session.value)


def _decline(options: int, names: tuple[str, ...], feed: dict[str, Any]) -> None:
    return None


def run(
    api: Api,
    session: c_void_p,
    options: int | None,
    names: Sequence[str],
    feed: Mapping[str, Array],
) -> list[Array]:
    """Compute the outputs in `names` from packed arrays."""
    # The inputs, then the outputs. C writes each straight into its place, so none can be lost.
    fed = len(feed)
    values = (c_void_p * (fed + len(names)))()
    start = addressof(values)
    try:
        for index, array in enumerate(feed.values()):
            create_value(api, array, start + index * _POINTER)
        outputs = start + fed * _POINTER
        api.Run(session, options, _texts(*feed), start, fed, _texts(*names), len(names), outputs)
        return [copy_out(api, value) for value in values[fed:]]
    finally:
        for value in values[::-1]:
            api.ReleaseValue(value)


@functools.lru_cache(maxsize=256)
def _texts(*names: str) -> object:
    return (c_char_p * len(names))(*(name.encode() for name in names))
