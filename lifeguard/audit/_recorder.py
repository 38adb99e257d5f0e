"""Recording where each handle and lease comes from, and who answers for it.

Whoever answers for leaks has an **account**. A test, a fixture or a script is the *ambient* account
for a time, on every thread. A `no_leaks` block is an account that follows the context, so blocks on
different threads and tasks do not answer for each other. A new thread has no context, so its work
is charged to every block that could have started it, and is judged by the last of them to end.

The core calls the recorder from any thread and from inside the collector. So nothing here takes a
lock, and shared dicts are copied with `list()` before they are walked. While there is no account,
the core does not call it at all.
"""

from __future__ import annotations

import threading
from contextvars import ContextVar
from dataclasses import dataclass

from .._core.context import set_variable
from .._core.process import process
from .._core.records import Record, Subscription, Trace, current_holder, current_task
from .._platform.stdlib import get_frame, warning_filters
from ._allow import Allow
from ._stack import Stack, capture, lines, users_line

_PRUNE_AT = 1024


@dataclass(slots=True, eq=False)
class Origin:
    """The making of one handle, lease or watched thing."""

    stack: Stack
    accounts: tuple[Account, ...]
    thread: object
    settled: bool = False  # reported or forgiven: no other account mentions it


@dataclass(slots=True)
class History(Trace):
    """What the audit has seen of one handle. It is the `trace` of the handle's record."""

    origin: Origin | None  # None if no audit saw it made
    closer: Stack | None = None  # empty if it is closed and nobody saw where
    dropped: bool = False  # collected unclosed, with something to free

    @property
    def closed_at(self) -> str | None:
        line = users_line(lines(self.closer or ()))
        return None if line is None else str(line)

    def collected(self, record: Record, is_leak: bool) -> bool:
        self.closer = ()  # the line that the collector interrupted would only mislead
        origin = self.origin
        if origin is None or record.leaks_at_exit or not is_leak:
            return False
        self.dropped = True
        # Where warnings are errors, this one would fail whatever code the collector interrupted.
        if origin.settled:
            return True
        return not _are_warnings_wanted() and any(
            not (account.judged or account.allow.matches(record.name, origin.stack))
            for account in origin.accounts
        )


class Account:
    def __init__(self, allow: Allow) -> None:
        self.allow = allow
        self.records: dict[int, Record] = {}  # by id, the handles that it made or leased
        self.judged = False
        self.pid = process.pid
        self._prune_at = _PRUNE_AT

    def add(self, record: Record) -> None:
        records = self.records
        records[record.id] = record
        if len(records) > self._prune_at:
            for old in list(records.values()):
                if old.is_done and not (old.trace and old.trace.dropped):
                    records.pop(old.id, None)
            self._prune_at = max(_PRUNE_AT, 2 * len(records))

    def answers_for(self, origin: Origin) -> bool:
        return self in origin.accounts and not origin.settled


class Block(Account):
    """The account of a `no_leaks` block. It is charged from its making until `leave()`."""

    def __init__(self, allow: Allow) -> None:
        super().__init__(allow)
        self._enclosing = _blocks_here()
        self._thread = this_thread()
        self._on_main = _is_main_thread()
        self._in_task = current_task() is not None
        _open_blocks[self] = None
        recorder.switch()
        set_variable(_context, (*self._enclosing, self))

    def leave(self) -> None:
        del _open_blocks[self]
        recorder.switch()
        set_variable(_context, _blocks_here())

    def may_have_started(self) -> bool:
        """Whether the current code, which is in no block, could be working for this one."""
        if this_thread() == self._thread:
            return not self._in_task  # its own tasks inherit its context
        return self._on_main or not _is_main_thread()

    def answers_for(self, origin: Origin) -> bool:
        rivals = (a for a in origin.accounts if a in _open_blocks and a not in self._enclosing)
        return super().answers_for(origin) and not any(rivals)


_open_blocks: dict[Block, None] = {}
_context: ContextVar[tuple[Block, ...]] = ContextVar("lifeguard.audit", default=())


def _blocks_here() -> tuple[Block, ...]:
    return tuple(block for block in _context.get() if block in _open_blocks)


def this_thread() -> object:
    return current_holder().stack


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _are_warnings_wanted() -> bool:
    """Whether the latest filter asks for every warning, as that of `pytest.warns` does."""
    return any(action == "always" and text is None for action, text, *_ in warning_filters()[:1])


class _Recorder:
    def __init__(self) -> None:
        self._ambient_account: Account | None = None
        self._subscription = Subscription(self)

    @property
    def ambient(self) -> Account | None:
        return self._ambient_account

    @ambient.setter
    def ambient(self, account: Account | None) -> None:
        self._ambient_account = account
        self.switch()

    def switch(self) -> None:
        """Hear from the core if, and only if, there is an account."""
        # Another thread may open or close one meanwhile, so look again after each change.
        while (is_wanted := bool(_open_blocks or self._ambient())) != self._subscription.is_on:
            self._subscription.switch(is_wanted)

    def _ambient(self) -> tuple[Account, ...]:
        ambient = self.ambient
        return () if ambient is None or ambient.allow.everything else (ambient,)

    def accounts(self) -> tuple[Account, ...]:
        """Those that answer for what is being made now."""
        accounts = self._ambient()
        if _open_blocks:
            blocks = _blocks_here() or [b for b in list(_open_blocks) if b.may_have_started()]
            accounts = (*accounts, *blocks)
        return accounts

    def _charge(self, record: Record) -> Origin | None:
        accounts = self.accounts()
        for account in accounts:
            account.add(record)
        return Origin(capture(get_frame(3)), accounts, this_thread()) if accounts else None

    # The core's Observer. Each stack starts at the core's frame, since those below it would only be
    # passed over, at a cost.

    def made(self, record: Record) -> None:
        origin = self._charge(record)
        if origin is not None:
            record.trace = History(origin)

    def leased(self, record: Record) -> Origin | None:
        return self._charge(record)

    def closing(self, records: list[Record]) -> None:
        stack = capture(get_frame(2))
        for record in records:
            history = record.trace
            if history is None:
                record.trace = History(None, closer=stack)
            elif history.closer is None:
                history.closer = stack


recorder = _Recorder()


def origin_of(record: Record) -> Origin | None:
    history: History | None = record.trace
    return None if history is None else history.origin
