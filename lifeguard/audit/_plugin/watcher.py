"""Driving a watch of the process through pytest's tests and fixtures.

A look at the process costs too much to take around every fixture. So what no hook saw being made is
charged to a wider fixture if one was running, and otherwise to the test, with whose function-scoped
fixtures it fails in any case.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Generator, Sequence
from types import ModuleType
from typing import Any

import pytest

from _lifeguard_pytest import setting

from .._entry import Entry
from .._recorder import Account
from .._stack import Author, author
from .._verdict import judge
from .._watch import options
from .._watch.holders import held_by
from .._watch.kind import CannotWatch, Kind, Thing
from .._watch.watch import Watch
from .accounts import FixtureAccount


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
        self._is_running = False
        self._blind_spots: list[str] = []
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

    def begin(self, item: pytest.Item, test: Account) -> None:
        if self._failure is not None:
            item.session.shouldfail = self._failure
            raise pytest.fail.Exception(self._failure, False)
        if self._watch is not None:
            self._watch.begin(test)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        self._run(True)
        try:
            return (yield)
        finally:
            self._run(False)

    def enter(self, fixture: FixtureAccount) -> Callable[[], object]:
        """A fixture's setup or teardown begins. Returns what to call at its end."""
        watch, was_running, is_wide = self._watch, self._is_running, fixture.scope != "function"
        if watch is None or not (fixture.is_users or is_wide):
            return bool
        earlier = watch.charge(fixture) if is_wide else None
        self._run(True)

        def leave() -> None:
            if is_wide:
                watch.charge(earlier)
            self._run(was_running)

        return leave

    def _run(self, is_running: bool) -> None:
        self._is_running = is_running
        if self._watch is not None:
            self._watch.run(is_running)

    def verdicts(
        self,
        accounts: dict[Account, bool],
        wide: Sequence[FixtureAccount],
        nobody: Account,
        report: pytest.TestReport,
        let_go: Callable[[], object],
    ) -> dict[Account, list[Entry]]:
        """Judge the accounts that have ended, each of which comes with whether it is excused."""
        if (watch := self._watch) is None:
            return {}
        found = {}
        with watch.judging(list(accounts), sum(len(text) for _, text in report.sections)):
            for account, is_excused in accounts.items():
                if watch.charges(account):
                    fixtures = [each for each in wide if each is not account]
                    owners = _Owners(self._config, fixtures, nobody)
                    if is_excused:
                        watch.forgive(account)
                    else:
                        found[account] = judge(watch.trial(account, let_go, owners.of))
        return found


class _Owners:
    """Who else a suspect belongs to: a wider fixture that is to close it, or another plugin."""

    def __init__(
        self, config: pytest.Config, fixtures: list[FixtureAccount], nobody: Account
    ) -> None:
        self._config, self._fixtures, self._nobody = config, fixtures, nobody

    def of(self, kind: Kind, thing: Thing) -> Account | None:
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
        for fixture in self._fixtures:
            if fixture.is_factory_of(stack):
                return fixture
            if any(kind.stands_for(value, thing) for value in held_by(fixture.roots())):
                return fixture
        return None
