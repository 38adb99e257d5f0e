"""Auditing one block or function."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from .._errors import LifeguardError
from .._gate import current_task
from ._allow import Allow
from ._entry import Entry
from ._recorder import Block
from ._text import count, tree
from ._threads import ThreadWatch
from ._verdict import Trial, close_account, judge, trial

F = TypeVar("F", bound=Callable[..., Any])


class LeakError(LifeguardError, AssertionError):
    """An audited block left something behind. `leaks` has an entry for each thing."""

    __module__ = "lifeguard.audit"

    def __init__(self, message: str, leaks: Iterable[Entry] = ()) -> None:
        super().__init__(message)
        self.leaks: list[Entry] = list(leaks)


class no_leaks:
    """Raise LeakError if a `with` or `async with` block, or a decorated function, leaks.

    A leak is a handle still open, a lease still held, or a handle dropped unclosed; with `threads`,
    also a thread still running. `allow` has shell-style patterns for the names of deliberate ones,
    or for the modules that make them. A block that raises is not judged.
    """

    __module__ = "lifeguard.audit"

    def __init__(self, *, allow: Iterable[str] = (), threads: bool = False) -> None:
        self._allow = Allow(allow)
        self._threads = bool(threads)
        self._entered: tuple[Block, ThreadWatch | None] | None = None

    def __enter__(self) -> None:
        if self._entered is not None:
            raise RuntimeError("this no_leaks() is in use; call no_leaks() again for each block")
        block = Block(self._allow)
        self._entered = block, ThreadWatch(block) if self._threads else None

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        __tracebackhide__ = True
        _raise_for(judge(self._leave(has_failed=kind is not None)))

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        __tracebackhide__ = True
        _raise_for(await _judge_on_loop(self._leave(has_failed=kind is not None)))

    def _leave(self, has_failed: bool) -> Trial:
        assert self._entered is not None
        (block, threads), self._entered = self._entered, None
        block.leave()
        try:
            return [] if has_failed else (yield from trial(block, threads))
        finally:
            close_account(block)
            if threads is not None:
                threads.stop()

    def __call__(self, function: F) -> F:
        if isinstance(function, type) or not callable(function):
            raise TypeError(f"no_leaks() decorates a function, not {function!r}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                "no_leaks() cannot decorate a generator, whose body runs after the call has "
                "returned; use `with no_leaks()` inside it"
            )
        audit = functools.partial(no_leaks, allow=self._allow.patterns, threads=self._threads)

        def audited(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with audit():
                return function(*args, **kwargs)

        async def audited_async(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            async with audit():
                return await function(*args, **kwargs)

        wrapper = audited_async if inspect.iscoroutinefunction(function) else audited
        return cast(F, functools.wraps(function)(wrapper))


async def _judge_on_loop(hearing: Trial) -> list[Entry]:
    if current_task() is None:  # not asyncio
        return judge(hearing)
    import asyncio

    try:
        while True:
            await asyncio.sleep(next(hearing))
    except StopIteration as verdict:
        leaks: list[Entry] = verdict.value
        return leaks
    finally:
        hearing.close()


def _raise_for(leaks: list[Entry]) -> None:
    __tracebackhide__ = True
    if leaks:
        raise LeakError(f"{count(leaks)}:\n{tree(leaks)}", leaks)
