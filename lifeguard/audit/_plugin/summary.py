"""Gathering the findings of a session, from this process or from pytest-xdist's workers."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, TypedDict, cast

import pytest

from .._formats import json_document, writable

FINDINGS = "lifeguard_findings"  # an attribute of a teardown report: a list of them, as JSON


class Finding(TypedDict):
    """The leaks of one test or fixture."""

    test: str | None  # None for a fixture that is wider than a function
    fixture: str | None
    place: str  # where the fixture is defined
    scope: str
    text: str
    leaks: list[dict[str, Any]]


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._findings: dict[str, Finding] = {}
        self._path: str | None = config.getoption("lifeguard_report")
        if self._path is not None:
            try:
                self._path = writable(self._path)
            except OSError as error:
                message = f"--lifeguard-report: cannot write {self._path!r}: {error.strerror}"
                raise pytest.UsageError(message) from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (text := getattr(report, FINDINGS, None)) is None:
            return
        for finding in json.loads(text):
            # A wide fixture that leaks in the same way each time it is set up is listed once.
            ways = sorted({json.dumps([leak["kind"], leak["stack"]]) for leak in finding["leaks"]})
            key = json.dumps([finding["test"], finding["fixture"], finding["place"], ways])
            self._findings.setdefault(key, finding)

    @pytest.hookimpl(tryfirst=True)  # before the JUnit XML is written
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        findings = [finding for _, finding in sorted(self._findings.items())]
        texts = defaultdict(list)
        for finding in findings:
            if finding["test"] is None:
                texts[finding["fixture"], finding["place"]].append(finding["text"])
        if texts and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        errors = [_error(f"fixture {name}", each) for (name, _), each in texts.items()]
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


def _error(name: str, texts: list[str]) -> pytest.TestReport:
    """A report for the terminal and JUnit alone: other plugins would take it for one of a test."""
    return pytest.TestReport(name, (name, None, name), {}, "failed", "\n\n".join(texts), "teardown")
