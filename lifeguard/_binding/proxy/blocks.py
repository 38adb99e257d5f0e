"""What leaving `with` does.

On a file it frees the object, so it has to wait for the other calls and take the place of the close
method. On a connection it often just ends a transaction. Python does not say which, so unless
`with_closes=` does, we guess, and check the guess once the object's `__exit__` has run:

    guess           the object then is    so
    it closes       closed                all is well
                    open                  it is closed now; a later use raises and names the cause
                    of unknown state      it is kept, and a later `close()` is passed on to it
    it stays open   closed                the proxy is closed too

Where blocks are nested, a doubtful guess closes only at the outermost.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from enum import Enum
from typing import Any

from ..._core.closeable import Closeable
from ..._core.context import run_apart
from ..._core.leases import current_holder
from ..._errors import BusyError, ClosedError
from .member import Member, intercepted

Meaning = Enum("Meaning", ["CLOSES", "LIKELY_CLOSES", "MAY_CLOSE", "LIKELY_STAYS", "STAYS"])


def meaning(kind: type, method: str, close: str, told: bool | None) -> Meaning:
    """What `__exit__` or `__aexit__` is taken to do."""
    if told is not None:
        return Meaning.CLOSES if told else Meaning.STAYS
    leave = inspect.unwrap(getattr(kind, method))
    if leave is getattr(kind, close, None):
        return Meaning.CLOSES
    if close in getattr(getattr(leave, "__code__", None), "co_names", ()):
        return Meaning.LIKELY_CLOSES
    is_connection = hasattr(kind, "commit") or hasattr(kind, "cursor")
    return Meaning.LIKELY_STAYS if is_connection else Meaning.MAY_CLOSE


class Blocks:
    """The `with` blocks of one object."""

    def __init__(self) -> None:
        self.entered: list[None] = []  # an item for each
        self.closer: object = None  # the thread that has called `close()`
        self.was_guessed = False  # that the block which has ended closes the object
        self.in_doubt: list[Any] = []  # the object, if it may still need closing

    @staticmethod
    def of(member: Member) -> Blocks:
        if member.blocks is None:
            member.blocks = Blocks()
        blocks: Blocks = member.blocks
        return blocks

    def leave(self, guess: Meaning) -> bool:
        """Whether this is where the object is freed."""
        del self.entered[-1:]
        if guess is Meaning.MAY_CLOSE:
            return not self.entered
        return guess in (Meaning.CLOSES, Meaning.LIKELY_CLOSES)


def entering(forward: Callable[..., Any]) -> Callable[..., Any]:
    def enter(self: Any) -> Any:
        result = forward(self)
        Blocks.of(self._lifeguard_member).entered.append(None)
        return result

    return enter


def leaving(forward: Callable[..., Any], guess: Meaning) -> Callable[..., Any]:
    def leave(self: Any, *exc_info: object) -> object:
        member = self._lifeguard_member
        if not Blocks.of(member).leave(guess):
            try:
                return forward(self, *exc_info)
            finally:
                if guess is Meaning.LIKELY_STAYS and _has_closed_itself(self):
                    self.handle.close()
        results: list[object] = []

        def free(obj: Any) -> None:
            with _Ending(member, obj, guess):
                results.append(obj.__exit__(*exc_info))

        is_late = self.handle.closed
        if not is_late:
            member.free = free
        self.handle.close()
        if is_late and exc_info[0] is None:
            _check_skipped(self, guess)
        return any(results)

    return leave


def leaving_async(forward: Callable[..., Any], guess: Meaning) -> Callable[..., Any]:
    """A destructor cannot await, so it hands the object to the task, which may stop waiting:

    destructor   hands the object over, then looks whether the task is waiting
    task         stops waiting, then looks for the object

    At least one of them finds it, and only one can take it. The destructor then just closes it.
    """

    async def leave(self: Any, *exc_info: object) -> object:
        member = self._lifeguard_member
        if not Blocks.of(member).leave(guess):
            try:
                return await forward(self, *exc_info)
            finally:
                if guess is Meaning.LIKELY_STAYS and _has_closed_itself(self):
                    await self.handle.aclose()
        if self.handle.closed:
            await self.handle.aclose()
            if exc_info[0] is None:
                _check_skipped(self, guess)
            return False
        handed: list[Any] = []
        is_waiting = True

        def free(obj: Any) -> None:
            handed.append(obj)
            if not is_waiting:
                for late in _taken(handed):
                    getattr(late, member.close)()

        result = None
        with _keeping_owner(self):
            member.free = free
            try:
                await self.handle.aclose()
            finally:
                is_waiting = False
                for obj in _taken(handed):
                    with member.sparing_children(), _Ending(member, obj, guess):
                        result = await obj.__aexit__(*exc_info)
        return result

    return leave


class _Ending(ExitStack):
    """Around an `__exit__` that takes the place of the close method, to see whether it did."""

    def __init__(self, member: Member, obj: Any, guess: Meaning) -> None:
        super().__init__()
        if guess is Meaning.CLOSES or member.close is None:
            return
        self._obj, self._blocks, self._close = obj, member.blocks, getattr(obj, member.close)
        self._blocks.was_guessed = True
        self._has_closed = False
        self.callback(self._check)
        if not self.enter_context(intercepted(obj, member.close, self._note_close)):
            self._has_closed = guess is Meaning.LIKELY_CLOSES

    def _note_close(self, *args: object, **kwargs: object) -> object:
        self._has_closed = True
        return self._close(*args, **kwargs)

    def _check(self) -> None:
        is_closed = self._has_closed or _is_closed(self._obj)
        if is_closed:
            self._blocks.was_guessed = False
        elif is_closed is None:
            self._blocks.in_doubt.append(self._obj)
        else:
            self._close()


def _is_closed(obj: Any) -> bool | None:
    """What the object itself says, or None. A closed connection makes no cursor (PEP 249)."""
    for name in "closed", "is_closed":
        answer = getattr(obj, name, None)
        if isinstance(answer, int):
            return bool(answer)
    if not hasattr(obj, "cursor"):
        return None
    try:
        cursor = obj.cursor()
    except Exception as error:
        return True if "closed" in str(error).lower() else None
    if inspect.iscoroutine(cursor):
        cursor.close()
    return None


def _has_closed_itself(proxy: Any) -> bool:
    """If so, the destructor is left with nothing to do."""

    def look() -> bool:
        with proxy.handle.lease() as obj:
            if not _is_closed(obj):
                return False
            proxy._lifeguard_member.close = None
            return True

    try:
        return run_apart(look)
    except (BusyError, ClosedError):  # another task has its lock, or it has been closed
        return False


def _check_skipped(proxy: Any, guess: Meaning) -> None:
    """The proxy was closed during the block, so its `__exit__` cannot run. It may be a commit."""
    is_own_doing = proxy._lifeguard_member.blocks.closer == current_holder().stack
    if guess is Meaning.MAY_CLOSE and not is_own_doing:
        raise ClosedError(
            f"{proxy.handle.name!r} was closed during its `with` block, so its own exit did not "
            "run; if that only closes it, pass with_closes=True"
        )


def _keeping_owner(proxy: Any) -> Any:
    """For freeing an object after its destructor has run."""
    parent, owner = proxy._lifeguard_parent, proxy._lifeguard_member.family.owner
    handle = owner() if parent is None else parent.handle
    return nullcontext() if handle is None else handle._hold()


def closing(name: str) -> Callable[..., object]:
    @functools.wraps(Closeable.close)
    def close(self: Any, **options: Any) -> object:
        _note_closer(self)
        Closeable.close(self, **options)
        return _finish_closing(self, name)

    return close


def closing_async(name: str) -> Callable[..., Any]:
    @functools.wraps(Closeable.aclose)
    async def aclose(self: Any, **options: Any) -> object:
        _note_closer(self)
        await Closeable.aclose(self, **options)
        return _finish_closing(self, name)

    return aclose


def _note_closer(proxy: Any) -> None:
    blocks = proxy._lifeguard_member.blocks
    if blocks is not None and not proxy.handle.closed:
        blocks.closer = current_holder().stack


def _finish_closing(proxy: Any, name: str) -> object:
    """Returns what the object's own method did, to the first who asks once that has run."""
    member = proxy._lifeguard_member
    if member.blocks is not None and member.blocks.in_doubt:
        with _keeping_owner(proxy):
            for obj in _taken(member.blocks.in_doubt):
                return getattr(obj, name)()
    return next(iter(_taken(member.results)), None)


def _taken(items: list[Any]) -> list[Any]:
    """The one item, for the one thread that pops it."""
    try:
        return [items.pop()]
    except IndexError:
        return []


def explain(proxy: Any, error: ClosedError) -> None:
    """Say so if a guess is why the proxy is closed."""
    blocks = proxy._lifeguard_member.blocks
    if blocks is not None and blocks.was_guessed and "with_closes" not in str(error):
        hint = "leaving `with` closed it; if it should stay open, pass with_closes=False to proxy()"
        error.args = (f"{error}: {hint}",)
