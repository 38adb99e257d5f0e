"""Letting the leaks of a baseline pass, and bringing it up to date.

Whichever process runs a test decides whether it fails, and says on its report what it leaked. The
process that gets all the reports, which under pytest-xdist is the controller, writes the file.

Which test fills a cache depends on the order and the selection, and tests are renamed. So the test
in an entry only tells an update whether that entry has been tried. A leak is known by its *source*,
a kind and a function, and each process may leave as many as all that source's entries add up to.
"""

import json
import math
import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import pytest

from _lifeguard_pytest import setting

from .._entry import Entry
from .._formats import writable
from .._stack import users_line
from .._text import printable, size_in
from .._watch.options import ENTRY_KINDS
from . import baseline
from .baseline import Counts, Leak, composed
from .watcher import watched

JUDGED = "lifeguard_judged"  # an attribute of a teardown report: subjects and their leaks, as JSON
FIRSTS = "lifeguard_firsts"  # another: what was let pass the first time
Subject: TypeAlias = tuple[str, str]  # the first two fields of a Leak
Source: TypeAlias = tuple[str, str]  # the other two
Culprit = TypeVar("Culprit")

RUN: Subject = "run", "all tests"
_MEMORY_SLACK = 1.5  # the heap does not grow by quite the same amount twice

# From Python 3.12 these have no frames, and a baseline is for every version.
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")


class Known:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_updating = setting(config, "update_baseline")
        self.path = _path(config)
        self._listed: defaultdict[Subject, Counts] = defaultdict(dict)
        self._limits: Counter[Source] = Counter()
        self._left: Counter[Leak] = Counter()  # in this process; the most at any one verdict
        self._totals: Counter[Source] = Counter()  # of those
        self._above: defaultdict[Source, list[str]] = defaultdict(list)  # who passed their entry
        self._exceeded: set[Source] = set()
        self._to_send: dict[Subject, tuple[Counts, bool]] = {}  # with whether that is all it leaks
        self._found: Counts = {}
        self._firsts: Counter[Leak] = Counter()
        self._tried: set[Subject] = set()
        self._is_part = True  # of the suite, for all that is known so far
        self._collected: defaultdict[str, set[str]] = defaultdict(set)  # test functions, by file
        self._size = 0  # tests collected
        self._lines: list[str] = []
        if self.path is not None:
            for leak, count in self._read(self.path).items():
                self._listed[leak[:2]][leak] = count
                self._limits[leak[2:]] += count or 0
        elif self._is_updating:
            raise pytest.UsageError("--lifeguard-update-baseline needs --lifeguard-baseline=FILE")

    def _read(self, path: Path) -> Counts:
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
                    return {}
                cause += "; add --lifeguard-update-baseline to make it"
        raise pytest.UsageError(f"cannot use the lifeguard baseline {path}: {cause}")

    # Where the tests run.

    def new_among(
        self, subject: Subject, verdicts: dict[Culprit, list[Entry]], *, is_whole: bool
    ) -> dict[Culprit, list[Entry]]:
        """Take note of what a subject left, and return the leaks that are to fail.

        A test that was skipped is not whole: it may leak more where it runs to its end.
        """
        if self.path is None:
            return verdicts
        subject = subject[0], composed(subject[1])
        listed = self._listed.get(subject, {})
        counted: Counter[Leak] = Counter()
        uncounted: set[Leak] = set()
        sources: dict[int, Source] = {}  # by the entry's id
        for entry in (each for leaks in verdicts.values() for each in leaks):
            if entry.kind == "closed":
                continue
            leak = Leak(*subject, entry.kind, _function(entry))
            covering = [] if self._is_updating else _uncounted(listed, leak, entry)
            uncounted.update(covering)
            if not covering:
                counted[leak] += _amount(entry)
                sources[id(entry)] = leak[2:]
        is_whole &= subject != RUN or not self._is_part
        self._to_send[subject] = {**dict.fromkeys(uncounted), **counted}, is_whole
        grown = {leak[2:] for leak, count in counted.items() if self._is_too_many(leak, count)}
        new: dict[Culprit, list[Entry]] = {}
        for culprit, leaks in verdicts.items():
            if not self._is_updating and any(sources.get(id(each)) in grown for each in leaks):
                new[culprit] = [
                    e for e in leaks if e.kind == "closed" or sources.get(id(e)) in grown
                ]
        return new

    def _is_too_many(self, leak: Leak, count: int) -> bool:
        """A fixture that is set up again, or a test that is run again, counts once."""
        source, slack = leak[2:], _MEMORY_SLACK if leak.kind == "memory" else 1
        self._totals[source] += max(count - self._left[leak], 0)
        self._left[leak] = max(count, self._left[leak])
        is_above = count > slack * (self._listed.get(leak[:2], {}).get(leak) or 0)
        if is_above:
            self._above[source].append(leak.name)
        if self._totals[source] <= slack * self._limits[source]:
            return False
        # One test fails for those before it that grew within the limit, and no more need to.
        is_first = source not in self._exceeded
        self._exceeded.add(source)
        return is_above or is_first

    def notes_on(self, leaks: list[Entry]) -> list[str]:
        """Why these fail, of those that the baseline has."""
        notes = []
        for source in sorted({(each.kind, _function(each)) for each in leaks} & self._exceeded):
            if limit := self._limits[source]:
                unit = " kB" * (source[0] == "memory")
                what = " from ".join(filter(None, source))
                where = printable(", ".join(self._above[source][-3:]))
                notes.append(
                    f"The baseline allows {limit:,}{unit} of {what}, "
                    f"and there are now {self._totals[source]:,}{unit}. It grew in {where}."
                )
        return notes

    def send(self, report: pytest.TestReport, let_pass: list[Entry]) -> None:
        if self._is_updating and let_pass:
            test = composed(report.nodeid)
            leaks = [Leak("test", test, each.kind, _function(each)) for each in let_pass]
            setattr(report, FIRSTS, json.dumps([each for each in leaks if each.function]))
        judged, self._to_send = self._to_send, {}
        news = [
            [subject, list(counts.items()), is_whole]
            for subject, (counts, is_whole) in judged.items()
            if counts or subject in self._listed
        ]
        if news:
            setattr(report, JUDGED, json.dumps(news))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        name = composed(item.nodeid)
        self._collected[_file(name)].add(_without_parameters(name))
        self._size += 1

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """A test that has been deleted or renamed leaks nothing."""
        config = self._config
        if any("::" in arg for arg in config.args) or config.getoption("lf", False):
            return
        has_files = any(arg.endswith(".py") for arg in config.args)
        self._is_part = has_files or len(session.items) < self._size
        for subject, name in self._listed:
            functions = self._collected.get(_file(name)) if subject == "test" else None
            if functions and _without_parameters(name) not in functions:
                self._to_send[subject, name] = {}, True

    # Where the reports arrive.

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for (subject, name), counts, is_whole in json.loads(getattr(report, JUDGED, "[]")):
            if is_whole:
                self._tried.add((subject, name))
            for fields, count in counts:
                leak = Leak(*fields)
                earlier = self._found.get(leak) or 0
                # Each of pytest-xdist's workers has a part of the run, but a whole fixture.
                self._found[leak] = count and (
                    count + earlier if leak[:2] == RUN else max(count, earlier)
                )
        self._firsts.update(Leak(*each) for each in json.loads(getattr(report, FIRSTS, "[]")))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.path is None or hasattr(self._config, "workerinput"):
            return
        listed = {leak: count for each in self._listed.values() for leak, count in each.items()}
        options = watched(self._config)
        unwatched = {entry for kind, entry in ENTRY_KINDS.items() if kind not in options.names}
        tried = {
            leak
            for leak in listed
            if (leak[:2] in self._tried and leak.kind not in unwatched) or self._has_no_file(leak)
        }
        if self._is_updating:
            self._update(self.path, listed, tried, session)
            return
        sources = {leak[2:] for leak, count in self._found.items() if count}
        leaked = {each for each in listed if each in self._found or each[2:] in sources}
        self._lines = [f"{len(leaked)} of the {len(listed)} in {self.path} leaked."]
        if gone := tried - leaked:
            self._lines.append(
                f"{len(gone)} no longer leak{'s' * (len(gone) == 1)}, "
                "which --lifeguard-update-baseline would remove:"
            )
            self._lines += [f"- {printable(str(leak))}" for leak in sorted(gone)]

    def _update(
        self, path: Path, listed: Counts, tried: set[Leak], session: pytest.Session
    ) -> None:
        # Each process lets a library's first pass, so a run with fewer processes reports more.
        sources = {leak[2:] for leak in self._found}
        for leak, firsts in self._firsts.items():
            if leak[2:] in sources:
                self._found[leak] = (self._found.get(leak) or 0) + firsts
        counts = self._found | {leak: listed[leak] for leak in listed.keys() - tried}
        for leak, count in self._found.items():
            if count and (earlier := counts[leak]):
                counts[leak] = max(count, earlier)
        try:
            baseline.write(path, counts)
        except OSError as error:
            self._lines = [f"Cannot write {path}: {error.strerror}"]
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        else:
            added, removed = len(counts.keys() - listed), len(listed.keys() - counts)
            self._lines = [f"Updated {path}: {added} added, {removed} removed."]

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


def _uncounted(listed: Counts, leak: Leak, entry: Entry) -> list[Leak]:
    """The entries of format 1 that cover a leak.

    That format had lines for memory, and took an installed test for a package's code.
    """
    innermost = [composed(f"{line.module}.{line.function}") for line in entry.stack[:1]]
    return [
        each
        for each, count in listed.items()
        if count is None
        and each.kind == leak.kind
        and (not leak.function or each.function in (leak.function, *innermost))
    ]


def _amount(entry: Entry) -> int:
    return math.ceil(size_in(entry.detail) / 1000) if entry.kind == "memory" else 1


def _function(entry: Entry) -> str:
    line = users_line([line for line in entry.stack if line.function not in _COMPREHENSIONS])
    return "" if line is None else composed(f"{line.module}.{line.function}")


def _file(nodeid: str) -> str:
    return nodeid.partition("::")[0]


def _without_parameters(nodeid: str) -> str:
    return nodeid.partition("::")[2].partition("[")[0]
