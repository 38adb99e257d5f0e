"""One call of Run."""

from collections.abc import Iterable, Mapping, Sequence
from ctypes import c_char_p, c_void_p, sizeof

from .api import Api, held
from .tensors import Array, copy_out, create_value


def run(
    api: Api,
    session: c_void_p,
    options: int | None,
    names: Sequence[str],
    feed: Mapping[str, Array],
) -> list[Array]:
    """Compute the outputs in `names` from packed arrays."""
    # The inputs, then the outputs. C writes each straight into its place, so none can be lost.
    values = (c_void_p * (len(feed) + len(names)))()
    places = [c_void_p.from_buffer(values, i * sizeof(c_void_p)) for i in range(len(values))]
    with held(places, lambda places: _release(api, places), "OrtValues"):
        for array, place in zip(feed.values(), places, strict=False):
            create_value(api, array, place)
        outputs = (c_void_p * len(names)).from_buffer(values, len(feed) * sizeof(c_void_p))
        api.Run(
            session, options, _texts(feed), values, len(feed), _texts(names), len(names), outputs
        )
        return [copy_out(api, value) for value in places[len(feed) :]]


def _texts(names: Iterable[str]) -> object:
    encoded = [name.encode() for name in names]
    return (c_char_p * len(encoded))(*encoded)


def _release(api: Api, values: list[c_void_p]) -> None:
    for value in reversed(values):
        api.ReleaseValue(value)
