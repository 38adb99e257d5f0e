"""One caller's wait for a load."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from time import monotonic
from typing import TYPE_CHECKING

from ..._gate import gate
from ..._gate.holder import Holder
from ..._platform.stdlib import running_asyncio_loop

if TYPE_CHECKING:
    from .entry import Entry

current_holder: Callable[[], Holder] = gate.current_holder

# The entry whose `size`, `load` or destructor is running in this context.
working_for: ContextVar[Entry | None] = ContextVar("lifeguard.cache", default=None)


class _Labels(reprlib.Repr):
    """A key may be a whole model, and its label goes into names and messages."""

    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 200

    def repr_bytes(self, key: bytes, level: int) -> str:
        return repr(key[:40]) + "..." * (len(key) > 40)


class Wait:
    """The caller sets `is_over`. The keeper sets `entry`, and answers once."""

    def __init__(
        self, key: Hashable, wake: Callable[[], object], is_reload: bool, is_async: bool
    ) -> None:
        self.key, self.wake, self.is_reload = key, wake, is_reload
        self.label = _Labels().repr(key)
        self.began = monotonic()
        self.holder = current_holder()
        self.stalls = task_of(self.holder) if is_async else stack_of(self.holder)
        self.loop = running_asyncio_loop() if is_async else None
        self.loader = working_for.get()
        self.entry: Entry | None = None
        self.error: BaseException | None = None
        self.is_answered = self.is_over = False

    def answer(self, error: BaseException | None = None) -> None:
        self.error, self.is_answered = error, True
        self.wake()


def stack_of(holder: Holder) -> Hashable:
    """What a blocking wait stalls: a thread or greenlet, with all the tasks on it."""
    return holder.thread, id(holder.greenlet)


def task_of(holder: Holder) -> Hashable:
    return holder.thread, id(holder.greenlet), id(holder.task)
