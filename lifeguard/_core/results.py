"""Refusing what a user's function returned: something lazy from a call, or no resource."""

import gc
from itertools import starmap
from types import AsyncGeneratorType, CoroutineType, GeneratorType

_DATA = frozenset({type(None), bool, bytes, dict, float, int, list, str, tuple})
_RUN_CODE = frozenset(
    {GeneratorType, CoroutineType, AsyncGeneratorType, filter, map, starmap, type(iter(int, 1))}
)
_SOURCES = (tuple, type(iter(())))  # in which `zip` and `chain` keep what they draw from


def check_result(result: object) -> None:
    """Raise TypeError for a generator or a coroutine, or a standard iterator that would run one."""
    if type(result) in _DATA or not _runs_code(result):
        return
    if isinstance(result, CoroutineType):
        result.close()  # or Python warns that it was never awaited
    raise TypeError(
        f"the function returned a {type(result).__name__}, which would run after its lease has "
        "ended; return a list, or take the lease inside it"
    )


def check_made(result: object, maker: str) -> None:
    """Raise unless what a factory returned can be the object that it was to make."""
    if result is None:
        raise ValueError(f"{maker} returned None; it must return the object that it makes")
    if isinstance(result, CoroutineType):
        result.close()
        raise TypeError(f"{maker} returned a coroutine, which nothing would await")


def _runs_code(result: object) -> bool:
    """Any other iterator, such as a cursor, cannot be judged: it may be there to be thrown away."""
    queue, seen = [result], {id(result)}
    for each in queue:
        kind = type(each)
        if kind in _RUN_CODE:
            return True
        is_source = each is not result and kind in _SOURCES
        if is_source or kind in (zip, enumerate) or kind.__module__ == "itertools":
            parts = [part for part in gc.get_referents(each) if id(part) not in seen]
            seen.update(map(id, parts))
            queue += parts
    return False
