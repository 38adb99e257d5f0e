"""The public functions. A program that calls neither does not pay for importing the rest."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from .._core.arguments import as_float, check_function, seconds, wrong_type
from .._core.handle import HandleLike, require_handle


@dataclass(frozen=True)
class Usage:
    """What the workers of a stand-in take."""

    pids: tuple[int, ...]  # of the workers that are alive
    memory: int  # their resident bytes, and their children's
    restarts: int


def isolate(
    factory: Callable[[], object],
    *,
    workers: int = 1,
    restart: bool = False,
    memory_limit: float | None = None,
    grace: float = 0.5,
    name: str | None = None,
    owner: HandleLike | None = None,
) -> Any:
    """Call `factory()` in a new process, and return a stand-in for the result.

    A worker takes one call at a time. A call that is told to stop has `grace` seconds to do so, and
    then its worker is killed. So is one that passes `memory_limit` bytes. When a worker dies the
    stand-in closes, unless `restart` is true.
    """
    check_function("factory", factory, "callable")
    if isinstance(workers, bool) or not isinstance(workers, numbers.Integral):
        raise wrong_type("workers", "an int", workers)
    if workers < 1:
        raise ValueError(f"workers must be 1 or more, not {workers}")
    if not isinstance(restart, bool):
        raise wrong_type("restart", "True or False", restart)
    limit, patience = _bytes(memory_limit), seconds(grace, "grace")
    if not (name is None or isinstance(name, str)):
        raise wrong_type("name", "a string or None", name)
    parent = None if owner is None else require_handle("owner", owner)
    if missing := [package for package in ("cloudpickle", "psutil") if not find_spec(package)]:
        raise ImportError(
            f"isolate needs {' and '.join(missing)}: pip install 'lifeguard-handles[isolate]'"
        )

    from .keeper import Settings
    from .stand_in import open_stand_in

    return open_stand_in(factory, Settings(int(workers), restart, limit, patience), name, parent)


def usage(stand_in: object) -> Usage:
    """The processes behind a stand-in from `isolate`. It never waits for a call."""
    from .stand_in import StandIn, pool_of

    if not isinstance(stand_in, StandIn):
        raise wrong_type("stand_in", "what isolate() returned", stand_in)
    return Usage(*pool_of(stand_in).usage())


def _bytes(given: object) -> float | None:
    if given is None:
        return None
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise wrong_type("memory_limit", "a number of bytes or None", given)
    number = as_float(given)
    if not number > 0:
        raise ValueError(f"memory_limit must be more than zero, not {number:g}")
    return number
