"""Inputs for a model: made up from its signature, or read from the user's file."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Feed: TypeAlias = dict[str, NDArray[Any]]

_FIRST_AXIS = 1  # usually the batch
_OTHER_AXIS = 64
_TENSOR = re.compile(r"tensor\((bool|u?int(?:8|16|32|64)|float16|float|double|string)\)")
_NUMPY_NAMES = {"float": "float32", "string": "object"}


def make_up(inputs: Sequence[Any], dimensions: Mapping[str, int]) -> tuple[Feed, dict[str, int]]:
    """Return a feed for these NodeArgs, and the size that each symbolic dimension got."""
    shapes = {
        each.name: [
            f"{each.name}:{axis}" if size in (None, "") else size
            for axis, size in enumerate(each.shape)
        ]
        for each in inputs
    }
    sizes: dict[str, int] = {}
    for shape in shapes.values():
        for axis, size in enumerate(shape):
            if isinstance(size, str):
                sizes.setdefault(size, dimensions.get(size, _OTHER_AXIS if axis else _FIRST_AXIS))
    if unknown := [name for name in dimensions if name not in sizes]:
        known = ", ".join(sizes) or "none"
        raise ValueError(f"the model has no symbolic dimension {unknown[0]!r} (it has {known})")
    return {
        each.name: _fill(each, [sizes.get(size, size) for size in shapes[each.name]])
        for each in inputs
    }, sizes


def _fill(argument: Any, shape: list[Any]) -> NDArray[Any]:
    match = _TENSOR.fullmatch(argument.type)
    if match is None:
        raise ValueError(
            f"input {argument.name!r} is a {argument.type}, and the drill feeds only numpy arrays"
        )
    dtype = np.dtype(_NUMPY_NAMES.get(match[1], match[1]))
    if dtype.kind == "f":
        return np.random.default_rng(0).random(shape).astype(dtype)
    # Zero is the one integer that is an index into any table.
    return np.full(shape, "text" if dtype.kind == "O" else 0, dtype)


def read(path: str) -> Feed:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except Exception as error:
        raise ValueError(f"cannot read {path} as a .npz file: {error}") from None
