"""Results inside lists, tuples, sets and dicts."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable
from itertools import chain
from operator import is_
from typing import Any

# Results of these types are returned with no further look.
DATA = frozenset({type(None), bool, bytes, float, int, str})

KINDS = (list, tuple, dict, set, frozenset, deque)
_ROWS = frozenset({list, tuple})


def replaced(container: Any, replace: Callable[[Any], Any], path: frozenset[int]) -> Any:
    """A container with `replace(item)` for each item. It is the same one if none has changed.

    `path` has the ids of the containers that this one is in, as it may be in itself.
    """
    is_dict = isinstance(container, dict)
    old = [*container, *container.values()] if is_dict else container
    if DATA.issuperset(map(type, old)) or id(container) in path:
        return container
    if _ROWS.issuperset(map(type, old)) and DATA.issuperset(map(type, chain.from_iterable(old))):
        return container
    path, old = path | {id(container)}, list(old)
    new = [
        replaced(item, replace, path) if issubclass(type(item), KINDS) else replace(item)
        for item in old
    ]
    if all(map(is_, old, new)):
        return container
    if isinstance(container, tuple | frozenset):
        return getattr(container, "_make", type(container))(new)
    twin = copy.copy(container)
    twin.clear()
    if is_dict:
        half = len(new) // 2
        twin.update(dict(zip(new[:half], new[half:], strict=True)))
    elif isinstance(twin, set):
        twin.update(new)
    else:
        twin.extend(new)
    return twin
