"""Awaiting a call that blocks.

The loop's default executor will not do: it may be full of the very calls that a close has to
cancel, and the interpreter joins its threads before the exit shutdown can run.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from .._errors import DestroyError
from .background import spawn
from .log import log

T = TypeVar("T")


async def run_aside(function: Callable[[], T]) -> T:
    """Call a function on a new thread. It runs to its end even if the task is cancelled."""
    import asyncio

    loop = asyncio.get_running_loop()
    future: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def unheard(result: object, error: BaseException | None) -> None:
        for failure in getattr(error if isinstance(error, DestroyError) else result, "errors", ()):
            log("a destructor failed after its caller had stopped waiting", failure)

    def deliver(result: object, error: BaseException | None) -> None:
        if future.cancelled():
            unheard(result, error)
        else:
            future.set_result((result, error))

    def chore() -> None:
        outcome: tuple[object, BaseException | None]
        try:
            outcome = function(), None
        except BaseException as error:
            outcome = None, error
        try:
            loop.call_soon_threadsafe(deliver, *outcome)
        except RuntimeError:  # the loop is closed
            unheard(*outcome)

    if not spawn(chore):
        return function()
    result: T
    result, error = await future
    if error is not None:
        raise error
    return result
