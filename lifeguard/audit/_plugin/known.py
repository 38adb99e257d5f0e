"""Letting the leaks of a baseline pass, and bringing it up to date.

Whichever process runs a test decides whether it fails, and says on its report what it leaked. The
process that gets all the reports, which under pytest-xdist is the controller, writes the file.
"""

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any, TypeAlias

import pytest

from _lifeguard_pytest import setting

from .._entry import Entry
from .._formats import writable
from .._stack import users_line
from .._text import printable
from .._watch.options import ENTRY_KINDS
from . import baseline
from .baseline import Leak, composed
from .watcher import watched

JUDGED = "lifeguard_judged"  # an attribute of a teardown report: subjects and their leaks, as JSON
Subject: TypeAlias = tuple[str, str]  # the first two fields of a Leak

# From Python 3.12 these have no frames, and a baseline is for every version.
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")


class Known:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_updating = setting(config, "update_baseline")
        self.path = _path(config)
        self._listed: defaultdict[Subject, set[Leak]] = defaultdict(set)
        self._to_send: dict[Subject, set[Leak]] = {}
        self._judged: dict[Subject, set[Leak]] = {}
        self._collected: defaultdict[str, set[str]] = defaultdict(set)  # test functions, by file
        self._lines: list[str] = []
        if self.path is not None:
            for leak in self._read(self.path):
                self._listed[leak[:2]].add(leak)
        elif self._is_updating:
            raise pytest.UsageError("--lifeguard-update-baseline needs --lifeguard-baseline=FILE")

    def _read(self, path: Path) -> set[Leak]:
        try:
            if self._is_updating and not hasattr(self._config, "workerinput"):
                writable(str(path))
            return baseline.read(path)
        except baseline.Damaged as error:
            cause = str(error)
        except OSError as error:
            cause = str(error.strerror)
            if isinstance(error, FileNotFoundError) and path.parent.is_dir():
                if self._is_updating:
                    return set()
                cause += "; add --lifeguard-update-baseline to make it"
        raise pytest.UsageError(f"cannot use the lifeguard baseline {path}: {cause}")

    # Where the tests run.

    def new_among(self, subject: Subject, entries: list[Entry]) -> list[Entry]:
        """Take note of a verdict, and return the leaks that are to fail."""
        if self.path is None:
            return entries
        subject = subject[0], composed(subject[1])
        listed, found = self._listed.get(subject, set()), self._to_send.setdefault(subject, set())
        new = []
        for entry in (entry for entry in entries if entry.kind != "closed"):
            leak = Leak(*subject, entry.kind, _function(entry))
            # A line may be known in one run and not in another, as under coverage.
            same = {each for each in listed if each.kind == leak.kind}
            matches = same & {leak} if leak.function else same
            found |= matches or {leak}
            if not matches and not self._is_updating:
                new.append(entry)
        return [each for each in entries if new and (each in new or each.kind == "closed")]

    def send(self, report: pytest.TestReport) -> None:
        judged, self._to_send = self._to_send, {}
        news = [
            [each, sorted(leaks)] for each, leaks in judged.items() if leaks or each in self._listed
        ]
        if news:
            setattr(report, JUDGED, json.dumps(news))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        name = composed(item.nodeid)
        self._collected[_file(name)].add(_without_parameters(name))

    def pytest_collection_finish(self) -> None:
        """A test that has been deleted or renamed leaks nothing."""
        config = self._config
        if any("::" in arg for arg in config.args) or config.getoption("lf", False):
            return
        for subject, name in self._listed:
            functions = self._collected.get(_file(name)) if subject == "test" else None
            if functions and _without_parameters(name) not in functions:
                self._to_send[subject, name] = set()

    # Where the reports arrive.

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for (subject, name), leaks in json.loads(getattr(report, JUDGED, "[]")):
            self._judged.setdefault((subject, name), set()).update(Leak(*each) for each in leaks)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.path is None or hasattr(self._config, "workerinput"):
            return
        listed = {leak for leaks in self._listed.values() for leak in leaks}
        found = {leak for leaks in self._judged.values() for leak in leaks}
        options = watched(self._config)
        unwatched = {entry for kind, entry in ENTRY_KINDS.items() if kind not in options.names}
        gone = {
            leak
            for leak in listed - found
            if (leak[:2] in self._judged and leak.kind not in unwatched) or self._has_no_file(leak)
        }
        if not self._is_updating:
            self._lines = [f"{len(listed & found)} of the {len(listed)} in {self.path} leaked."]
            if gone:
                self._lines.append(
                    f"{len(gone)} no longer leak{'s' * (len(gone) == 1)}, "
                    "which --lifeguard-update-baseline would remove:"
                )
                self._lines += [f"- {printable(str(leak))}" for leak in sorted(gone)]
            return
        try:
            baseline.write(self.path, (listed - gone) | found)
        except OSError as error:
            self._lines = [f"Cannot write {self.path}: {error.strerror}"]
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        else:
            self._lines = [
                f"Updated {self.path}: {len(found - listed)} added, {len(gone)} removed."
            ]

    def _has_no_file(self, leak: Leak) -> bool:
        """Node ids depend on the root directory, which has moved if the baseline is outside it."""
        root = self._config.rootpath
        is_same_root = self.path is not None and self.path.is_relative_to(root)
        return is_same_root and leak.subject == "test" and not (root / _file(leak.name)).exists()

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section("lifeguard: known leaks")
        for line in self._lines:
            terminalreporter.line(line)


def _path(config: pytest.Config) -> Path | None:
    given = setting(config, "baseline")
    if config.getoption("lifeguard_baseline") is not None:
        folder = config.invocation_params.dir
    elif given:
        folder = config.inipath.parent if config.inipath else config.rootpath
    else:
        return None
    return Path(os.path.normpath(folder / os.path.expanduser(given)))


def _function(entry: Entry) -> str:
    line = users_line([line for line in entry.stack if line.function not in _COMPREHENSIONS])
    return "" if line is None else composed(f"{line.module}.{line.function}")


def _file(nodeid: str) -> str:
    return nodeid.partition("::")[0]


def _without_parameters(nodeid: str) -> str:
    return nodeid.partition("::")[2].partition("[")[0]
