"""Charging each handle, and all that is watched, to a test or a fixture, and judging them.

Tests and fixtures each have an account, which is the ambient one while their code runs. Whatever
has ended is judged after a test's teardown, when other plugins are done with the test's values.

A test fails for its own leaks and for those of its function-scoped fixtures. A wider fixture ends
after some test that depends on the order, and under pytest-xdist once in each worker. So it fails
no test: its leaks only travel on that test's report, to `summary.py`. So does the memory that is
found after the last test, and what a failed test left, which is listed beside its failure.
"""

from __future__ import annotations

import gc
import json
import sys
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple, cast

import pytest

from .._allow import Allow
from .._entry import Entry
from .._formats import record
from .._recorder import Account, recorder
from .._stack import Stack
from .._text import count, kept_note, tree
from .._verdict import charges, close_account, forgive, judge, trial
from .._watch.dropped import OF_UNKNOWN_AGE
from .accounts import FixtureAccount
from .known import RUN, Known, Subject
from .summary import FINDINGS, LET_PASS, Finding
from .watcher import Watcher


class Culprit(NamedTuple):
    """The test, one of its fixtures, or something that fails the run but no test."""

    subject: Subject
    who: str
    heading: str = ""  # of its own error; with none, the test fails
    test: str | None = None
    fixture: str | None = None
    place: str = ""
    scope: str = "function"


class Auditor:
    def __init__(self, config: pytest.Config, watcher: Watcher, known: Known) -> None:
        self._config, self._watcher, self._known = config, watcher, known
        self._allow = Allow(config.getini("lifeguard_allow"))
        self._nobody = Account(self._allow)  # for what modules make when imported; never judged
        self._nobody.judged = True
        self._test: Account | None = None
        self._has_failed = self._has_skipped = False  # the current test
        self._is_last = False
        # A plugin that runs a test again throws away the reports of the earlier attempts.
        self._attempted: pytest.Item | None = None
        self._leaks: dict[Culprit, list[Entry]] = {}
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

        def begin() -> None:
            nonlocal outer
            outer, recorder.ambient = recorder.ambient, account
            self._watcher.enter(account)

        def end() -> None:
            self._watcher.leave(account, is_torn_down=True)
            recorder.ambient, account.is_open = outer, False
            self._wide.pop(account, None)
            self._ended.append(account)

        if account.is_wide:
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
            self._watcher.leave(account, is_torn_down=False)
            recorder.ambient = outer
            fixturedef.addfinalizer(begin)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, nextitem: pytest.Item | None) -> None:
        self._is_last = nextitem is None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._has_failed |= report.failed
        self._has_skipped |= report.skipped
        if report.when == "teardown":
            if item is not self._attempted:
                self._attempted, self._leaks = item, {}
            for culprit, leaks in self._judge(item, report).items():
                self._leaks[culprit] = leaks or self._leaks.get(culprit, [])
            self._tell(item, report)
            self._has_failed = self._has_skipped = False
        return report

    def _judge(self, item: pytest.Item, report: pytest.TestReport) -> dict[Culprit, list[Entry]]:
        test, ended = self._test, self._ended
        self._test, self._ended = None, []
        accounts: list[Account] = [*ended] if test is None else [test, *ended]

        def is_excused(account: Account) -> bool:
            """pytest keeps the exception of a wider fixture, and with it the fixture's locals."""
            is_wide = isinstance(account, FixtureAccount) and account.is_wide
            return is_wide and (cast(FixtureAccount, account).has_failed or not report.passed)

        def let_go() -> None:
            self._let_go(item)

        if self._watcher.options:
            let_go()  # what this drops is the test's doing
            if self._is_last:
                gc.collect()
        recorder.ambient = self._nobody
        excuses = {account: is_excused(account) for account in accounts}
        wide = [each for each in (*self._wide, *ended) if each.is_wide]
        leaks = self._watcher.verdicts(item, excuses, wide, self._nobody, report)
        if any(any(charges(account)) for account in accounts):
            for account in accounts:
                self._reassign(account, wide)
            for account in filter(is_excused, accounts):
                forgive(account)
            for account in accounts:
                leaks[account] = judge(trial(account, let_go=let_go)) + leaks.get(account, [])
        found: dict[Culprit, list[Entry]] = {}
        for account in accounts:
            close_account(account)
            if not excuses[account]:
                own = found.setdefault(_culprit(item, account), [])
                for leak in leaks.get(account, []):
                    is_anyones = leak.detail == OF_UNKNOWN_AGE
                    (found.setdefault(_THE_RUN, []) if is_anyones else own).append(leak)
        if self._is_last:
            found.setdefault(_THE_RUN, [])
            for nodeid, leak in self._watcher.conclude().items():
                culprit = _THE_RUN if nodeid is None else _earlier_test(nodeid)
                found.setdefault(culprit, []).append(leak)
        return found

    def _tell(self, item: pytest.Item, report: pytest.TestReport) -> None:
        """Put what is not in the baseline on the report."""
        findings: list[Finding] = []
        for subject in dict.fromkeys(culprit.subject for culprit in self._leaks):
            own = {each: leaks for each, leaks in self._leaks.items() if each.subject == subject}
            is_unfinished = subject == ("test", item.nodeid) and self._has_failed
            if not is_unfinished:  # a failed test is left out of the baseline
                is_whole = subject[0] == "fixture" or not self._has_skipped
                own = self._known.new_among(subject, own, is_whole=is_whole)
            for culprit, leaks in own.items():
                if leaks:
                    notes = self._known.notes_on(leaks)
                    findings.append(_finding(culprit, leaks, notes, is_unfinished))
        let_pass = self._watcher.take_let_pass()
        self._known.send(report, let_pass)
        if findings:
            setattr(report, FINDINGS, json.dumps(findings))
        if let_pass:
            setattr(report, LET_PASS, json.dumps(list(map(kept_note, let_pass))))
        texts = [each["text"] for each in findings if not (each["heading"] or each["is_aside"])]
        if texts:
            vars(report).pop("wasxfail", None)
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


_THE_RUN = Culprit(RUN, "the run as a whole", "the run", scope="session")


def _earlier_test(nodeid: str) -> Culprit:
    who = f"{nodeid}, which no wider fixture freed"
    return Culprit(("test", nodeid), who, f"heap of {nodeid}", nodeid)


def _culprit(item: pytest.Item, account: Account) -> Culprit:
    subject = "test", item.nodeid
    if not isinstance(account, FixtureAccount):
        return Culprit(subject, "this test", test=item.nodeid)
    name, scope = account.name, account.scope
    who = f"the {scope}-scoped fixture {name!r}"
    if not account.is_wide:
        return Culprit(subject, who, "", item.nodeid, name, account.place)
    subject = "fixture", f"{account.module}.{name}"
    return Culprit(subject, who, f"fixture {name}", None, name, account.place, scope)


def _finding(culprit: Culprit, leaks: list[Entry], notes: list[str], is_aside: bool) -> Finding:
    return Finding(
        test=culprit.test,
        fixture=culprit.fixture,
        place=culprit.place,
        scope=culprit.scope,
        heading=culprit.heading,
        is_aside=is_aside,
        text="\n".join([f"lifeguard: {count(leaks)} from {culprit.who}:", tree(leaks), *notes]),
        leaks=[record(leak) for leak in leaks],
    )
