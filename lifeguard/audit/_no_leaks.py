"""Auditing one block or function."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from .._core.records import current_task
from .._errors import LifeguardError
from ._allow import Allow
from ._entry import Entry
from ._recorder import Block
from ._text import count, tree
from ._verdict import Trial, close_account, judge, trial
from ._watch import options
from ._watch.watch import Watch

F = TypeVar("F", bound=Callable[..., Any])


class LeakError(LifeguardError, AssertionError):
    """An audited block left something behind. `leaks` has an entry for each thing."""

    __module__ = "lifeguard.audit"

    def __init__(self, message: str, leaks: Iterable[Entry] = ()) -> None:
        super().__init__(message)
        self.leaks: list[Entry] = list(leaks)


class no_leaks:
    """Raise LeakError if a `with` or `async with` block, or a decorated function, leaks.

    A leak is a handle still open, a lease still held, or a handle dropped unclosed. `watch` adds
    any of "fds", "threads" (as `threads=True` does), "children", "tasks", "temp", "ipc", "maps" and
    "memory", or "all". `track` has classes, or their dotted names, whose instances must be closed.
    `allow` has shell-style patterns for the names of deliberate leaks, or for the modules that make
    them. A block that raises is not judged.
    """

    __module__ = "lifeguard.audit"

    def __init__(
        self,
        *,
        allow: Iterable[str] = (),
        threads: bool = False,
        watch: Iterable[str] = (),
        track: Iterable[type | str] = (),
        memory_threshold: int | str = options.THRESHOLD,
    ) -> None:
        self._allow = Allow(allow)
        kinds = [*options.parse(watch).kinds, *["threads"] * bool(threads)]
        self._options = options.parse(kinds, track, memory_threshold)
        self._entered: tuple[Block, Watch | None] | None = None

    def __enter__(self) -> None:
        self._enter()

    def _enter(self) -> None:
        if self._entered is not None:
            raise RuntimeError("this no_leaks() is in use; call no_leaks() again for each block")
        watch = Watch(self._options) if self._options else None
        for blind_spot in watch.blind_spots if watch else ():
            warnings.warn(f"lifeguard: {blind_spot}", RuntimeWarning, stacklevel=3)
        block = Block(self._allow)
        self._entered = block, watch
        if watch is not None:
            watch.begin(block)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        __tracebackhide__ = True
        _raise_for(judge(self._leave(has_failed=kind is not None)))

    async def __aenter__(self) -> None:
        self._enter()

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        __tracebackhide__ = True
        _raise_for(await _judge_on_loop(self._leave(has_failed=kind is not None)))

    def _leave(self, has_failed: bool) -> Trial:
        assert self._entered is not None
        (block, watch), self._entered = self._entered, None
        block.leave()
        try:
            watched = [] if watch is None else (yield from watch.conclude(block, has_failed))
            return [] if has_failed else [*(yield from trial(block)), *watched]
        finally:
            close_account(block)

    def __call__(self, function: F) -> F:
        if isinstance(function, type) or not callable(function):
            raise TypeError(f"no_leaks() decorates a function, not {function!r}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                "no_leaks() cannot decorate a generator, whose body runs after the call has "
                "returned; use `with no_leaks()` inside it"
            )
        audit = functools.partial(
            no_leaks,
            allow=self._allow.patterns,
            watch=self._options.kinds,
            track=self._options.tracked,
            memory_threshold=self._options.threshold,
        )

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
