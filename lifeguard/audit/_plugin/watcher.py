"""Driving a watch of the process through pytest's tests and fixtures.

A look at the process costs too much to take around every fixture. So what no hook saw being made is
charged to a wider fixture if one was running, and otherwise to the test, with whose function-scoped
fixtures it fails in any case.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Generator, Sequence
from types import ModuleType
from typing import Any, cast

import pytest

from _lifeguard_pytest import setting

from .._entry import Entry
from .._recorder import Account
from .._stack import Author, author
from .._text import size_text
from .._verdict import judge
from .._watch import options
from .._watch.holders import Holdings
from .._watch.kind import CannotWatch, Kind, Thing
from .._watch.memory import NAME, Memory
from .._watch.watch import Watch
from .accounts import FixtureAccount
from .growth import Growth


def watched(config: pytest.Config) -> options.Options:
    threshold = setting(config, "memory_threshold") or options.THRESHOLD
    try:
        parsed = options.parse(setting(config, "watch"), setting(config, "track"), threshold)
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"lifeguard: {error}") from None
    for flag, given in ("watch", parsed.kinds), ("track", parsed.tracked):
        if config.getoption(f"lifeguard_{flag}") and not given:
            raise pytest.UsageError(f"--lifeguard-{flag} was given nothing to {flag}")
    return parsed


class Watcher:
    """Does nothing if there is nothing to watch."""

    def __init__(self, config: pytest.Config) -> None:
        self.options = watched(config)
        self._config = config
        self._watch: Watch | None = None
        self._failure: str | None = None
        self._blind_spots: list[str] = []
        self._running: list[Account] = []  # the test, and the wider fixtures inside it
        self._growth = Growth(self.options.threshold)
        if self.options:
            # The hooks go in before test modules bind names. The classes may not be importable yet.
            try:
                self._blind_spots = Watch(dataclasses.replace(self.options, tracked=())).blind_spots
            except CannotWatch as error:
                raise pytest.UsageError(f"lifeguard: {error}") from None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        try:
            self._watch = Watch(self.options)
        except CannotWatch as error:
            self._failure = f"lifeguard: {error}"
            if not hasattr(self._config, "workerinput"):  # a worker can only fail a test
                raise pytest.UsageError(self._failure) from None
        else:
            self._config.add_cleanup(self._watch.stop)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for blind_spot in self._blind_spots:
            terminalreporter.line(f"lifeguard: {blind_spot}", yellow=True)

    # Who is charged.

    def begin(self, item: pytest.Item, test: Account) -> None:
        if self._failure is not None:
            item.session.shouldfail = self._failure
            raise pytest.fail.Exception(self._failure, False)
        if self._watch is not None:
            self._running = [test]
            self._watch.begin(test)

    def enter(self, fixture: FixtureAccount) -> None:
        """A fixture's setup or teardown begins."""
        if self._watch is not None and fixture.is_wide:
            self._running.append(fixture)
            self._watch.charge(fixture)

    def leave(self, fixture: FixtureAccount, *, is_torn_down: bool) -> None:
        """A fixture stays charged just after its teardown, which is when pytest frees its value."""
        if self._watch is not None and fixture in self._running:
            self._running.remove(fixture)
            if not is_torn_down:
                self._watch.charge(self._running[-1] if self._running else None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, object, object]:
        """What pytest reads and keeps to describe an exception is not the test's."""
        if self._watch is None or call.excinfo is None:
            return (yield)
        charged = self._watch.charge(None)
        try:
            return (yield)
        finally:
            self._watch.charge(charged)

    # Verdicts.

    def verdicts(
        self,
        item: pytest.Item,
        accounts: dict[Account, bool],
        wide: Sequence[FixtureAccount],
        nobody: Account,
        report: pytest.TestReport,
    ) -> dict[Account, list[Entry]]:
        """Judge the accounts that have ended, each of which comes with whether it is excused."""
        if (watch := self._watch) is None:
            return {}
        found, self._running = {}, []
        self._growth.free(-self._unreported())  # between the tests
        output = sum(sys.getsizeof(text) for _, text in report.sections)
        with watch.judging(list(accounts), output):
            for account, is_excused in accounts.items():
                if not watch.charges(account):
                    continue
                if is_excused:
                    watch.forgive(account)
                    continue
                fixtures = _all_but(account, wide)
                used = [] if isinstance(account, FixtureAccount) else _used(item, fixtures)
                owners = _Owners(self._config, fixtures, used, nobody)
                found[account] = judge(watch.trial(account, owners.of))
        self._growth.add(item.nodeid, self._unreported())
        return found

    def _unreported(self) -> int:
        memory = cast(Memory | None, self._watch and self._watch.kind("memory"))
        if memory is None:
            return 0
        size, memory.unreported = memory.unreported, 0
        return size

    def take_let_pass(self) -> list[Entry]:
        if self._watch is None:
            return []
        entries, self._watch.let_pass = self._watch.let_pass, []
        return entries

    def conclude(self) -> dict[str | None, Entry]:
        """After the last test: the memory that is lost, by test, and under None by the run."""
        growth, watch = self._growth, self._watch
        if watch is None:
            return {}
        self._growth = Growth(self.options.threshold)
        found: dict[str | None, Entry] = {
            step.test: Entry("memory", NAME, detail=size_text(step.size)) for step in growth.large()
        }
        recurring = growth.recurring()
        steps = recurring or growth.small()
        size = sum(step.size for step in steps)
        if size >= self.options.threshold:
            detail = f"{size_text(size)} over {len(steps)} tests, the most in {steps[0].test}"
            entry = Entry("memory", NAME, detail=detail)
            if recurring:
                found[None] = entry
            else:
                watch.let_pass.append(entry)
        return found


def _all_but(account: object, wide: Sequence[FixtureAccount]) -> list[FixtureAccount]:
    return [each for each in wide if each is not account]


def _used(item: pytest.Item, fixtures: list[FixtureAccount]) -> list[FixtureAccount]:
    names = getattr(item, "fixturenames", ())
    return [each for each in fixtures if each.name in names]


class _Owners:
    """Who else a suspect belongs to: a wider fixture that is to close it, or another plugin."""

    def __init__(
        self,
        config: pytest.Config,
        fixtures: list[FixtureAccount],
        used: list[FixtureAccount],
        nobody: Account,
    ) -> None:
        self._config, self._used, self._nobody = config, used, nobody
        self._fixtures = {fixture: Holdings(fixture.roots()) for fixture in fixtures}

    def of(self, kind: Kind, thing: Thing) -> Account | None:
        if isinstance(kind, Memory):  # only the fixture's teardown can show whether it is there
            return next((each for each in self._used if each.is_open and each.can_grow), None)
        stack, birth = thing.origin.stack, thing.birth
        if stack and author(stack[0][0].co_filename) is Author.PACKAGE:
            plugins = self._config.pluginmanager.get_plugins()
            names = {each.__name__ for each in plugins if isinstance(each, ModuleType)}
            if stack[0][2] in names and not any(
                author(c.co_filename) is Author.USER for c, _, _ in stack
            ):
                return self._nobody
        while birth is not None and (birth := birth.parent) is not None:
            for fixture in self._fixtures:
                if fixture in birth.origin.accounts:  # it was made on one of the fixture's threads
                    return fixture
        for fixture, held in self._fixtures.items():
            if fixture.is_factory_of(stack) or (not thing.is_final and (kind, thing) in held):
                return fixture
        return None
