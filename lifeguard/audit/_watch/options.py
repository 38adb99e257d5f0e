"""What to watch, checked once for pytest, `lifeguard run` and `no_leaks` alike."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from .._entry import Kind

KINDS = ("fds", "threads", "children", "tasks", "temp", "ipc", "maps", "memory")
# The kind of Entry that each reports.
ENTRY_KINDS: dict[str, Kind] = {
    "fds": "fd",
    "threads": "thread",
    "children": "child",
    "tasks": "task",
    "temp": "temp",
    "ipc": "ipc",
    "maps": "map",
    "memory": "memory",
    "instances": "instance",
}
THRESHOLD = 4_000_000
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True)
class Options:
    kinds: tuple[str, ...] = ()
    tracked: tuple[type | str, ...] = ()
    threshold: int = THRESHOLD

    @property
    def names(self) -> tuple[str, ...]:
        """Of the kinds, with that of the tracked classes."""
        return (*self.kinds, "instances") if self.tracked else self.kinds

    def __bool__(self) -> bool:
        return bool(self.names)


def parse(
    watch: Iterable[str] = (), track: Iterable[type | str] = (), threshold: int | str = THRESHOLD
) -> Options:
    """Raises TypeError or ValueError. Each string may list several, by commas or spaces."""
    kinds = set()
    for item in _items(watch, "watch", "['fds', 'threads']"):
        if not isinstance(item, str):
            raise TypeError(f"each kind to watch must be a string, not {item!r}")
        if item.lower() not in (*KINDS, "all"):
            raise ValueError(f"cannot watch {item!r}: the kinds are {', '.join(KINDS)} and all")
        kinds.add(item.lower())
    tracked = []
    for item in _items(track, "track", "[Client, 'pkg.Pool']"):
        if not isinstance(item, type | str):
            raise TypeError(f"each item to track must be a class or its name, not {item!r}")
        tracked.append(item)
    watched = tuple(kind for kind in KINDS if kind in kinds or "all" in kinds)
    return Options(watched, tuple(tracked), _size(threshold))


def _items(given: object, name: str, example: str) -> list[object]:
    if isinstance(given, str | bytes | type) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a list, such as {example}, not {given!r}")
    items: list[object] = []
    for item in given:
        items += item.replace(",", " ").split() if isinstance(item, str) else [item]
    return items


def _size(given: object) -> int:
    if isinstance(given, bool) or not isinstance(given, int | str):
        raise TypeError(f"the memory threshold must be an integer or a string, not {given!r}")
    match = re.fullmatch(r"(\d+(?:_\d{3})*(?:\.\d+)?)\s*([kmg]i?|)b?", str(given).strip().lower())
    if match is None or (size := round(float(match[1]) * _UNITS[match[2]])) < 1:
        raise ValueError(
            f"the memory threshold must be a positive size, such as 500kB or 2MB, not {given!r}"
        )
    return size
