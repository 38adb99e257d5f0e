"""A generator that runs in a worker."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from .._errors import CallCancelledError
from .._platform.interrupts import or_else
from .._platform.stdlib import unbroken_entry
from .call import Answer, Call
from .link import Ask, Told
from .values import Packed


class Stream(Generator[Any, Any, Any], AsyncGenerator[Any, Any]):
    """Stepped as it is read, by `for` or by `async for`, whichever kind the generator is.

    It has its lease from the start. It has a worker from its first step until it ends, is closed,
    is dropped or is stopped. One that was stopped says so, and never just seems to be complete.
    """

    _stop: Callable[[], object] = bool  # in case Ctrl-C cuts `__init__` short

    def __init__(self, call: Call, opening: Packed | None) -> None:
        """`opening` is the request that makes the generator, if that has yet to be sent."""
        self._call, self._opening, self._stop = call, opening, call.stop
        self._is_finished = False
        self._reader: dict[None, object] = {}
        call.note_reader()

    @unbroken_entry
    def __del__(self) -> None:
        """Nothing else would free the worker, so Ctrl-C must not skip this."""
        try:
            self._stop()
        except BaseException:
            self._stop()
            raise

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stream cannot be copied or pickled")

    def __repr__(self) -> str:
        return f"<stream of {self._call.subject}>"

    def send(self, value: object, /) -> Any:
        return _item(self._resume("send", value), StopIteration)

    def throw(self, *error: Any) -> Any:
        return _item(self._resume("throw", *error), StopIteration)

    def close(self) -> None:
        with suppress(CallCancelledError):  # then the keeper closes it
            self._resume("close")

    async def asend(self, value: object, /) -> Any:
        return _item(await self._aresume("send", value), StopAsyncIteration)

    async def athrow(self, *error: Any) -> Any:
        return _item(await self._aresume("throw", *error), StopAsyncIteration)

    async def aclose(self) -> None:
        with suppress(CallCancelledError):
            await self._aresume("close")

    def _resume(self, step: str, *args: Any) -> Answer:
        requests = self._requests(step, args)

        def perform() -> Answer:
            answer: Answer = Told.RETURNED, None
            if requests:
                with self._call.cover_step():
                    for request in requests:
                        answer = self._call.step(*request)
            return self._note(answer)

        return or_else(perform, partial(self._note, (Told.RAISED, None)))

    async def _aresume(self, step: str, *args: Any) -> Answer:
        requests = self._requests(step, args)
        answer: Answer = Told.RETURNED, None
        try:
            if requests:
                with self._call.cover_step():
                    for request in requests:
                        answer = await self._call.astep(*request)
            return self._note(answer)
        except BaseException:
            self._note((Told.RAISED, None))
            raise

    def _requests(self, step: str, args: tuple[Any, ...]) -> list[tuple[int, Packed]]:
        """What to send for this step. The step must end with `_note`."""
        if self._is_finished and step == "throw":
            raise args[0]
        if self._is_finished or (step == "close" and self._opening is not None):
            return []
        requests = [(Ask.RESUME, self._call.pack((step, args)))]
        if self._reader.setdefault(None, requests) is not requests:
            raise ValueError("generator already executing")
        opening, self._opening = self._opening, None
        return requests if opening is None else [(Ask.CALL, opening), *requests]

    def _note(self, answer: Answer) -> Answer:
        if answer[0] == Told.YIELDED:
            self._call.note_reader()
        else:
            self._is_finished = True
            self._call.stop()
        self._reader.clear()
        return answer


def _item(answer: Answer, end: type[Exception]) -> Any:
    told, value = answer
    if told == Told.YIELDED:
        return value
    raise end() if value is None else end(value)
