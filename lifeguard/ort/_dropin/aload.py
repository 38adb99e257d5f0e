"""Making a session from a task. The handle's destructor closes one that nobody came for."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import lifeguard
from lifeguard import Handle
from lifeguard._loading.errors import empty_frames

T = TypeVar("T")


async def off_the_loop(make: Callable[[], T]) -> T:
    """Await a function that loads a session, which is closed if the task has gone by then."""
    arrived: list[Any] = []
    handle = Handle(arrived, _close_unclaimed, name="a session being loaded")
    try:
        await lifeguard.acall(handle, partial(_arrive, make))
        session: T = arrived.pop()
        return session
    except BaseException as error:
        empty_frames(error)
        raise
    finally:
        del make
        handle.close(wait=False)


def _arrive(make: Callable[[], Any], arrived: list[Any]) -> None:
    arrived.append(make())


def _close_unclaimed(arrived: list[Any]) -> None:
    while arrived:
        arrived.pop()._reference.current().close(wait=False)  # a subclass may have its own close()
