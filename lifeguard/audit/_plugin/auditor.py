"""Charging each handle, and all that is watched, to a test or a fixture, and judging them.

Tests and fixtures each have an account, which is the ambient one while their code runs. Whatever
has ended is judged after a test's teardown, when other plugins are done with the test's values.

A test fails for its own leaks and for those of its function-scoped fixtures. A wider fixture ends
after some test that depends on the order, and under pytest-xdist once in each worker. So it fails
no test: its leaks only travel on that test's report, to `summary.py`.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Generator, Iterable
from typing import Any

import pytest

from .._allow import Allow
from .._entry import Entry
from .._formats import record
from .._recorder import Account, recorder
from .._stack import Stack
from .._text import count, tree
from .._verdict import charges, close_account, forgive, judge, trial
from .accounts import FixtureAccount
from .known import Known, Subject
from .summary import FINDINGS, Finding
from .watcher import Watcher


class Auditor:
    def __init__(self, config: pytest.Config, watcher: Watcher, known: Known) -> None:
        self._config, self._watcher, self._known = config, watcher, known
        self._allow = Allow(config.getini("lifeguard_allow"))
        self._nobody = Account(self._allow)  # for what modules make when imported; never judged
        self._nobody.judged = True
        self._test: Account | None = None
        self._has_failed = False  # the current test
        self._wide: dict[FixtureAccount, None] = {}  # set up, and wider than a function
        self._ended: list[FixtureAccount] = []
        outer, recorder.ambient = recorder.ambient, self._nobody
        config.add_cleanup(lambda: setattr(recorder, "ambient", outer))

    def _allow_for(self, node: pytest.Item | pytest.Collector) -> Allow:
        patterns: list[str] = []
        for mark in node.iter_markers("lifeguard"):
            try:
                if mark.args or set(mark.kwargs) - {"allow"}:
                    raise TypeError("it takes only allow=[...]")
                patterns += Allow(mark.kwargs.get("allow", ())).patterns
            except TypeError as error:
                raise pytest.fail.Exception(f"@pytest.mark.lifeguard: {error}", False) from None
        return Allow([*self._allow.patterns, *patterns]) if patterns else self._allow

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._test = recorder.ambient = Account(self._allow_for(item))
        self._watcher.begin(item, self._test)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        account = FixtureAccount(self._allow_for(request.node), fixturedef, request)
        outer = recorder.ambient
        leave: Callable[[], object] = bool

        def begin() -> None:
            nonlocal outer, leave
            outer, recorder.ambient = recorder.ambient, account
            leave = self._watcher.enter(account)

        def end() -> None:
            leave()
            recorder.ambient = outer
            self._wide.pop(account, None)
            self._ended.append(account)

        if account.scope != "function":
            self._wide[account] = None
        # Finalizers run last to first, so these two enclose the fixture's own.
        fixturedef.addfinalizer(end)
        begin()
        try:
            return (yield)
        except BaseException:
            account.has_failed = True
            raise
        finally:
            leave()
            recorder.ambient = outer
            fixturedef.addfinalizer(begin)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._has_failed |= not report.passed
        if report.when == "teardown":
            recorder.ambient = self._nobody
            self._judge(item, report)
        return report

    def _judge(self, item: pytest.Item, report: pytest.TestReport) -> None:
        test, ended, has_failed = self._test, self._ended, self._has_failed
        self._test, self._ended, self._has_failed = None, [], False
        accounts: list[Account] = [*ended] if test is None else [test, *ended]

        def is_excused(account: Account) -> bool:
            """Code that raised did not get to its clean-up, and a traceback has its locals."""
            if not isinstance(account, FixtureAccount) or account.scope == "function":
                return has_failed
            return account.has_failed or not report.passed

        def let_go() -> None:
            self._let_go(item)

        excuses = {account: is_excused(account) for account in accounts}
        wide = [each for each in (*self._wide, *ended) if each.scope != "function"]
        leaks = self._watcher.verdicts(excuses, wide, self._nobody, report, let_go)
        if any(any(charges(account)) for account in accounts):
            for account in accounts:
                self._reassign(account, wide)
            for account in filter(is_excused, accounts):
                forgive(account)
            for account in accounts:
                leaks[account] = judge(trial(account, let_go=let_go)) + leaks.get(account, [])
        findings = []
        for account in accounts:
            close_account(account)
            if not excuses[account]:
                new = self._known.new_among(_subject(item, account), leaks.get(account, []))
                findings += [_finding(item, account, new)] if new else []
        self._known.send(report)
        if findings:
            setattr(report, FINDINGS, json.dumps(findings))
        if texts := [finding["text"] for finding in findings if finding["test"]]:
            report.outcome, report.longrepr = "failed", "\n\n".join(texts)

    def _reassign(self, account: Account, fixtures: Iterable[FixtureAccount]) -> None:
        """Move what a module or a wider fixture's factory made while this account was ambient."""
        factories = [each for each in fixtures if each is not account]
        for handle, origin, _ in list(charges(account)):
            makers = (each for each in factories if each.is_factory_of(origin.stack))
            maker = self._nobody if _is_importing(origin.stack) else next(makers, None)
            if maker is not None and not account.allow.matches(handle.name, origin.stack):
                origin.accounts = tuple(maker if a is account else a for a in origin.accounts)
                maker.add(handle)

    def _let_go(self, item: pytest.Item) -> None:
        """Drop the references to a finished test's values that pytest would keep for longer."""
        if isinstance(item, pytest.Function):
            item.funcargs.clear()
            if item.cls is not None:  # `self`, which pytest makes again if it is asked for
                vars(item).pop("_instance", None)
                item.obj = None
        for name in ("last_exc", "last_type", "last_value", "last_traceback"):
            vars(sys).pop(name, None)
        logging = self._config.pluginmanager.get_plugin("logging-plugin")
        if logging is not None:
            logging.caplog_handler.reset()
            logging.report_handler.reset()


def _is_importing(stack: Stack) -> bool:
    return any(
        code.co_name == "<module>"
        and getattr(sys.modules.get(module), "__file__", None) == code.co_filename
        and module != "__main__"
        for code, _, module in stack
    )


def _subject(item: pytest.Item, account: Account) -> Subject:
    if isinstance(account, FixtureAccount) and account.scope != "function":
        return "fixture", f"{account.module}.{account.name}"
    return "test", item.nodeid


def _finding(item: pytest.Item, account: Account, leaks: list[Entry]) -> Finding:
    fixture = account if isinstance(account, FixtureAccount) else None
    scope = fixture.scope if fixture else "function"
    who = f"the {scope}-scoped fixture {fixture.name!r}" if fixture else "this test"
    return Finding(
        test=item.nodeid if scope == "function" else None,
        fixture=fixture.name if fixture else None,
        place=fixture.place if fixture else "",
        scope=scope,
        text=f"lifeguard: {count(leaks)} from {who}:\n{tree(leaks)}",
        leaks=[record(leak) for leak in leaks],
    )
