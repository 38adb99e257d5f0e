"""Charging each handle to a test or a fixture, and judging them.

Tests and fixtures each have an account, which is the ambient one while their code runs. Whatever
has ended is judged after a test's teardown, when other plugins are done with the test's values.

A test fails for its own leaks and for those of its function-scoped fixtures. A wider fixture ends
after some test that depends on the order, and under pytest-xdist once in each worker. So it fails
no test: its leaks only travel on that test's report, to `summary.py`.
"""

from __future__ import annotations

import inspect
import json
import sys
from collections.abc import Generator, Iterable
from types import CodeType
from typing import Any

import pytest

from ..audit._allow import Allow
from ..audit._entry import Entry
from ..audit._formats import record
from ..audit._recorder import Account, recorder
from ..audit._stack import Stack
from ..audit._text import count, tree
from ..audit._verdict import charges, forgive, judge, trial
from .summary import FINDINGS, Finding


class FixtureAccount(Account):
    def __init__(self, allow: Allow, fixture: pytest.FixtureDef[Any], scope: str) -> None:
        super().__init__(allow)
        self.name = fixture.argname
        self.scope = scope
        self.has_failed = False
        function = inspect.unwrap(fixture.func)
        self._code: CodeType | None = getattr(function, "__code__", None)
        self._has_teardown = (
            inspect.isgeneratorfunction(function)
            or inspect.isasyncgenfunction(function)
            or "request" in fixture.argnames
        )

    @property
    def place(self) -> str:
        """Tells apart fixtures that have the same name."""
        return f"{self._code.co_filename}:{self._code.co_firstlineno}" if self._code else ""

    def is_factory_of(self, stack: Stack) -> bool:
        """Whether a function defined inside the fixture made this, for its teardown to close."""
        nested = [self._code] if self._code and self._has_teardown else []
        for code in nested:
            nested += [each for each in code.co_consts if isinstance(each, CodeType)]
        return any(code is own for code, _, _ in stack for own in nested)


class Auditor:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._allow = Allow(config.getini("lifeguard_allow"))
        self._nobody = Account(self._allow)  # for what modules make when imported; never judged
        self._nobody.judged = True
        self._test: Account | None = None
        self._has_failed = False  # the current test
        self._wide: dict[FixtureAccount, None] = {}  # set up, and wider than a function
        self._ended: list[FixtureAccount] = []
        outer, recorder.ambient = recorder.ambient, self._nobody
        config.add_cleanup(lambda: setattr(recorder, "ambient", outer))
        recorder.start()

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

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        account = FixtureAccount(self._allow_for(request.node), fixturedef, request.scope)
        outer = recorder.ambient

        def begin() -> None:
            nonlocal outer
            outer, recorder.ambient = recorder.ambient, account

        def end() -> None:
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
        if not any(any(charges(account)) for account in accounts):
            return
        for account in accounts:
            self._reassign(account, [*self._wide, *ended])

        def is_excused(account: Account) -> bool:
            """Code that raised did not get to its clean-up, and a traceback has its locals."""
            if not isinstance(account, FixtureAccount):
                return has_failed
            if account.scope == "function":
                return has_failed
            return account.has_failed or not report.passed

        for account in filter(is_excused, accounts):
            forgive(account)
        findings = [
            _finding(item, account, leaks)
            for account in accounts
            if (leaks := judge(trial(account, let_go=lambda: self._let_go(item))))
        ]
        if findings:
            setattr(report, FINDINGS, json.dumps(findings))
        if texts := [finding["text"] for finding in findings if finding["test"]]:
            report.outcome, report.longrepr = "failed", "\n\n".join(texts)

    def _reassign(self, account: Account, fixtures: Iterable[FixtureAccount]) -> None:
        """Move what a module or a wider fixture's factory made while this account was ambient."""
        factories = [each for each in fixtures if each.scope != "function" and each is not account]
        for node, origin, _ in list(charges(account)):
            makers = (each for each in factories if each.is_factory_of(origin.stack))
            maker = self._nobody if _is_importing(origin.stack) else next(makers, None)
            if maker is not None and not account.allow.matches(node.name, origin.stack):
                origin.accounts = tuple(maker if a is account else a for a in origin.accounts)
                maker.add(node)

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
