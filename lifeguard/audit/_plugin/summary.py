"""Gathering the findings of a session, from this process or from pytest-xdist's workers."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, TypedDict, cast

import pytest

from .._formats import json_document, writable
from .._text import KeptNote, kept_list

FINDINGS = "lifeguard_findings"  # an attribute of a teardown report: a list of them, as JSON
LET_PASS = "lifeguard_let_pass"  # another: notes on what was made once and kept


class Finding(TypedDict):
    """The leaks of one test or fixture."""

    test: str | None  # None for a fixture that is wider than a function, and for the run
    fixture: str | None
    place: str  # where the fixture is defined
    scope: str
    heading: str  # of an error of its own, if it fails no test
    is_aside: bool  # it is only listed, beside its test's failure
    text: str
    leaks: list[dict[str, Any]]


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._findings: dict[str, Finding] = {}
        self._let_pass: list[KeptNote] = []
        self._failures: dict[str, pytest.TestReport] = {}  # of the tests that are running
        self._path: str | None = config.getoption("lifeguard_report")
        if self._path is not None:
            try:
                self._path = writable(self._path)
            except OSError as error:
                message = f"--lifeguard-report: cannot write {self._path!r}: {error.strerror}"
                raise pytest.UsageError(message) from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._failures.setdefault(report.nodeid, report)
        if report.when != "teardown":
            return
        failure = self._failures.pop(report.nodeid, report)
        self._let_pass += [KeptNote(*each) for each in json.loads(getattr(report, LET_PASS, "[]"))]
        for finding in json.loads(getattr(report, FINDINGS, "[]")):
            if finding["is_aside"]:
                failure.sections.append(("left by the failed test", finding["text"]))
                continue
            # A wide fixture that leaks in the same way each time it is set up is listed once.
            ways = sorted({json.dumps([leak["kind"], leak["stack"]]) for leak in finding["leaks"]})
            ways = ways if finding["fixture"] else [finding["text"]]
            key = json.dumps(
                [finding[name] for name in ("test", "fixture", "place", "heading")] + ways
            )
            self._findings.setdefault(key, finding)

    @pytest.hookimpl(tryfirst=True)  # before the JUnit XML is written
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        findings = [finding for _, finding in sorted(self._findings.items())]
        texts = defaultdict(list)
        for finding in findings:
            if finding["heading"]:
                texts[finding["heading"], finding["place"]].append(finding["text"])
        if texts and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        errors = [_error(name, each) for (name, _), each in texts.items()]
        for plugin in session.config.pluginmanager.get_plugins():
            if type(plugin).__name__ == "LogXML":  # pytest gives its JUnit writer no name
                for error in errors:
                    cast(Any, plugin).pytest_runtest_logreport(error)
        terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        if texts and terminal is not None:
            terminal.stats.setdefault("error", []).extend(errors)
        if self._path is not None:
            records = [
                {"test": each["test"], "fixture": each["fixture"], "scope": each["scope"], **leak}
                for each in findings
                for leak in each["leaks"]
            ]
            Path(self._path).write_text(json_document("leaks", records), encoding="utf-8")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._let_pass:
            terminalreporter.section("lifeguard: let pass, as made once and kept")
            terminalreporter.line(kept_list(self._let_pass))


def _error(name: str, texts: list[str]) -> pytest.TestReport:
    """A report for the terminal and JUnit alone: other plugins would take it for one of a test."""
    return pytest.TestReport(name, (name, None, name), {}, "failed", "\n\n".join(texts), "teardown")
