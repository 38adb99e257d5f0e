"""Charging what appears in the process to an account, and judging what the account left.

A watch looks at the process whenever the account changes, and around each import. What a hook saw
being made is charged as a handle would be. Anything else is charged to the account of that time.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeAlias

from ..._core.process import process
from ..._core.records import current_task
from ..._platform.stdlib import RLock, current_frames, get_ident
from .. import _verdict
from .._entry import Entry
from .._recorder import Account
from .._stack import lines
from . import births, imports
from .kept import one_time, with_companions
from .kind import Kind, Suspect, Thing
from .options import ENTRY_KINDS, Options

# Says which other account owns a suspect, if any does.
Owner: TypeAlias = Callable[[Kind, Thing], Account | None]

_watches: dict[Watch, None] = {}


def _make(name: str, options: Options) -> Kind:
    """Each kind is the class named after its module."""
    module = importlib.import_module(f"{__package__}.{name}")
    kind: Kind = getattr(module, name.title())(options)
    return kind


class Watch:
    """Raises CannotWatch. It records nothing until it is first given an account."""

    def __init__(self, options: Options) -> None:
        births.install()
        self._kinds = [_make(name, options) for name in options.names]
        self._lock = RLock()  # for the kinds and `_importers`, since any thread may import
        self._is_looking = False
        self._account: Account | None = None
        self._depth = imports.depth()  # a watch may itself be inside an import
        self._importers: set[int] = set()
        self.let_pass: list[Entry] = []  # as made once and kept; for whoever lists them to take

    @property
    def blind_spots(self) -> list[str]:
        return [kind.blind_spot for kind in self._kinds if kind.blind_spot]

    def kind(self, name: str) -> Kind | None:
        return next((kind for kind in self._kinds if kind.name == name), None)

    def begin(self, account: Account) -> None:
        """A test, script or block begins."""
        _watches[self] = births.recording[self] = imports.listeners[self._hear_of_import] = None
        self.charge(account)
        for kind in self._kinds:
            kind.begin()

    def charge(self, account: Account | None) -> Account | None:
        """Charge this account from now on. Returns the one before it."""
        self._look()
        earlier, self._account = self._account, account
        return earlier

    def stop(self) -> None:
        for registry in births.recording, _watches:
            registry.pop(self, None)
        imports.listeners.pop(self._hear_of_import, None)
        for kind in self._kinds:
            kind.stop()

    def _look(self) -> None:
        with self._lock:
            if self._is_looking:  # and something that the look called has begun an import
                return
            self._is_looking = True
            try:
                for kind in self._kinds:
                    with suppress(OSError):  # the test has used up every descriptor, for now
                        kind.look(None if self._importers else self._account)
            finally:
                self._is_looking = False

    def _hear_of_import(self, depth: int, has_begun: bool) -> None:
        if depth != self._depth + 1:
            return
        with self._lock:
            self._look()
            (self._importers.add if has_begun else self._importers.discard)(get_ident())

    # The verdict.

    @contextmanager
    def judging(self, accounts: Sequence[Account], excused: int = 0) -> Iterator[None]:
        """Stop charging, while these accounts, which ended together, are tried or forgiven."""
        self.charge(None)
        for kind in self._kinds:
            kind.begin_judging(accounts, excused)
        try:
            yield
        finally:
            for kind in self._kinds:
                kind.end_judging()

    def charges(self, account: Account) -> list[Suspect]:
        """What the account answers for, as of the last look."""
        if account.pid != process.pid:  # a forked child has only copies of what its parent made
            return []
        found = []
        for kind in self._kinds:
            for thing in kind.things():
                origin, birth = thing.origin, thing.birth
                is_imported = birth is not None and birth.import_depth > self._depth
                if is_imported or origin.settled or all(each.judged for each in origin.accounts):
                    kind.forget(thing)
                elif account.answers_for(origin):
                    found.append((kind, thing))
        return found

    def _suspects(self, account: Account) -> list[Suspect]:
        return [
            (kind, thing)
            for kind, thing in self.charges(account)
            if not account.allow.matches(
                thing.name, thing.origin.stack, kind.name, ENTRY_KINDS[kind.name]
            )
        ]

    def conclude(
        self, account: Account, has_failed: bool = False, owner: Owner | None = None
    ) -> _verdict.Trial:
        """Judge a watch's only account, and stop."""
        try:
            with self.judging([account]):
                return [] if has_failed else (yield from self.trial(account, owner=owner))
        finally:
            self.stop()

    def forgive(self, account: Account) -> None:
        self._settle(self.charges(account))

    def trial(self, account: Account, owner: Owner | None = None) -> _verdict.Trial:
        """Judge an account, inside `judging`."""

        def in_doubt() -> list[Suspect]:
            self._look()
            return [each for each in self._suspects(account) if not each[1].is_final]

        def excuse() -> None:
            for kind, thing in in_doubt():
                kind.examine(thing)
            if owner is not None:
                self._give_away(account, owner)
            self.let_pass += self._report(one_time(self._suspects(account)))

        if not all(thing.is_final for _, thing in self._suspects(account)):
            yield from _verdict.clear(
                lambda: len(in_doubt()), lambda: _patience(in_doubt()), bool, excuse
            )
            self._look()
        return self._report(self._suspects(account))

    def _give_away(self, account: Account, owner: Owner) -> None:
        owned: dict[Account, list[Suspect]] = {}
        suspects = self._suspects(account)
        for suspect in suspects:
            if (other := owner(*suspect)) is not None:
                owned.setdefault(other, []).append(suspect)
        for other, chosen in owned.items():
            for kind, thing in with_companions(chosen, suspects):
                kind.transfer(thing, account, other)

    def _report(self, leaks: list[Suspect]) -> list[Entry]:
        leaks.sort(key=lambda leak: (self._kinds.index(leak[0]), _order(leak[1])))
        self._settle(leaks)
        return [
            Entry(
                ENTRY_KINDS[kind.name],
                thing.name,
                stack=lines(thing.origin.stack),
                detail=thing.detail,
            )
            for kind, thing in leaks
        ]

    def _settle(self, suspects: list[Suspect]) -> None:
        """No account mentions these again, in this watch or one around it."""
        for kind, thing in suspects:
            thing.origin.settled = True
            for watch in list(_watches):
                same = [theirs for theirs in watch._kinds if theirs.name == kind.name]
                with watch._lock:
                    for theirs in same:
                        theirs.forget(thing)


def _order(thing: Thing) -> tuple[float, str]:
    return (thing.birth.time if thing.birth else float("inf"), thing.name)


def _patience(suspects: list[Suspect]) -> float:
    """How long it is worth waiting for these to go."""
    if not suspects:
        return 0.0
    others = current_frames().keys() - {get_ident()}
    if any(kind.ends_by_itself or (t.birth and t.birth.thread in others) for kind, t in suspects):
        return _verdict.GRACE
    return _verdict._MOMENT if others or current_task() is not None else 0.0
