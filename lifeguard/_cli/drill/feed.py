"""Inputs for a model: made up from its signature, or read from the user's file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Feed: TypeAlias = dict[str, NDArray[Any]]
Made: TypeAlias = tuple[Feed, dict[str, int]]  # with the size that each symbolic dimension got

_TENSOR = re.compile(r"tensor\((bool|u?int(?:8|16|32|64)|float16|float|double|string)\)")
_NUMPY_NAMES = {"float": "float32", "string": "object"}
_NAMELESS = (None, "", "?")  # Paddle's exporter calls every symbolic axis "?"
_SIZES_BY_NAME = {
    r".*batch.*": 1,
    r".*channels?": 3,
    r"past\w*": 0,  # a decoder's first step, so that the mask is as long as the new tokens
    r"feature_size|n_mels": 80,
}
_SAMPLE_RATE = re.compile(r"sr|sampl(e|ing)_rate")


class Guess(NamedTuple):
    """What to assume where neither the user nor a name says. A first axis is taken for a batch."""

    middle_axis: int = 64
    last_axis: int = 64
    integer: int = 0  # the one value that is an index into any table


_DIVISORS = (4, 16)
_FIRST_GUESS = Guess()
_GUESSES = (
    _FIRST_GUESS,
    Guess(integer=1),  # a length or a count
    Guess(1, 512),  # a frame of audio, beside a state whose middle axis is the batch
    Guess(224, 224),  # an image classifier
    Guess(1, 16000),  # a second of audio
    Guess(80, 3000),  # a spectrogram
)


def candidates(inputs: Sequence[Any], dimensions: Mapping[str, int]) -> Iterator[list[Made]]:
    """Make up feeds that suit the usual kinds of model, the likeliest first.

    Each comes with smaller ones of its kind, to be tried in turn if a run takes too long.
    """
    for guess in _GUESSES:
        series = [make_up(inputs, dimensions, guess)]
        for divisor in _DIVISORS:
            middle, last = (max(1, size // divisor) for size in guess[:2])
            smaller = make_up(
                inputs, dimensions, guess._replace(middle_axis=middle, last_axis=last)
            )
            if smaller[1] != series[-1][1]:
                series.append(smaller)
        yield series


def make_up(
    inputs: Sequence[Any], dimensions: Mapping[str, int], guess: Guess = _FIRST_GUESS
) -> Made:
    """Return a feed for these NodeArgs.

    `dimensions` may give an axis by its name or, for that axis alone, as "INPUT:AXIS".
    """
    sizes: dict[str, int] = {}
    known: set[str] = set()
    feed = {}
    for each in inputs:
        shape = list(each.shape)
        for axis, name in enumerate(shape):
            if isinstance(name, int):
                continue
            position = f"{each.name}:{axis}"
            known.update((position, name))
            key = position if name in _NAMELESS or position in dimensions else name
            size = dimensions.get(key, dimensions.get(name, _size(name, axis, len(shape), guess)))
            shape[axis] = sizes.setdefault(key, size)
        feed[each.name] = _fill(each, shape, guess)
    if unknown := [name for name in dimensions if name not in known]:
        names = ", ".join(sizes) or "none"
        raise ValueError(f"the model has no symbolic dimension {unknown[0]!r} (it has {names})")
    return feed, sizes


def _size(name: str | None, axis: int, rank: int, guess: Guess) -> int:
    for pattern, size in _SIZES_BY_NAME.items():
        if re.fullmatch(pattern, name or "", re.IGNORECASE):
            return size
    if axis == 0:
        return 1
    return guess.last_axis if axis == rank - 1 else guess.middle_axis


def _fill(argument: Any, shape: list[int], guess: Guess) -> NDArray[Any]:
    match = _TENSOR.fullmatch(argument.type)
    if match is None:
        raise ValueError(
            f"input {argument.name!r} is a {argument.type}, and the drill feeds only numpy arrays; "
            "if the model can do without it, pass the others with --inputs FILE.npz"
        )
    dtype = np.dtype(_NUMPY_NAMES.get(match[1], match[1]))
    if dtype.kind in "fi" and dtype.itemsize > 1 and _SAMPLE_RATE.fullmatch(argument.name):
        return np.full(shape, 16000, dtype)
    if dtype.kind == "f":
        return np.asarray(np.random.default_rng(0).random(shape), dtype)
    return np.full(shape, {"O": "text", "b": False}.get(dtype.kind, guess.integer), dtype)


def read(path: str) -> Feed:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except Exception as error:
        raise ValueError(f"cannot read {path} as a .npz file: {error}") from None
