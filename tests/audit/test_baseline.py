"""Known leaks. Handles stand in for every kind, so that most runs need no process of their own."""

import json
import shutil

import pytest

import lifeguard.audit._plugin.known  # noqa: F401  (pytester unloads what a run imports)
from tests.audit.test_plugin import blamed, run  # noqa: F401

USE = "--lifeguard-baseline=known.json"
UPDATE = f"{USE} --lifeguard-update-baseline"
SUITE = """
@pytest.fixture(scope="module")
def shared(): keep(make("shared"))

def test_b(): keep(make("b"))
def test_a(shared): keep(make("a"))
def test_clean(): pass
"""
FILE = """\
{
  "version": 2,
  "known": [
    {"fixture": "test_it.shared", "kind": "open", "function": "lab.make", "count": 1},
    {"test": "test_it.py::test_a", "kind": "open", "function": "lab.make", "count": 1},
    {"test": "test_it.py::test_b", "kind": "open", "function": "lab.make", "count": 1}
  ]
}
"""
FORMAT_1 = FILE.replace(', "count": 1', "").replace(": 2,", ": 1,")

# ruff: noqa: F811  (the fixture `run`)


@pytest.fixture
def known(pytester):
    (pytester.path / "known.json").write_text(FILE)
    return pytester.path / "known.json"


@pytest.mark.parametrize("args", [[], ["-p", "xdist", "-n2"]], ids=["alone", "xdist"])
def test_updating_writes_it_whole_and_fails_nothing(run, pytester, args):
    assert blamed(run(SUITE, *args, flag=UPDATE, apart=bool(args))) == []
    assert (pytester.path / "known.json").read_text() == FILE


def test_only_new_leaks_fail_wherever_the_lines_are(run, known):
    code = SUITE.replace('keep(make("b"))', 'keep(make("b")), keep(lifeguard.Scope("new"))')
    result = run("\n\n\nimport lifeguard" + code, flag=USE)
    assert blamed(result) == ["ERROR test_b"]
    assert "'b'" not in result.stdout.str()
    assert known.read_text() == FILE


def test_a_renamed_test_passes(run, known):
    result = run(SUITE.replace("test_a", "test_renamed"), flag=USE)
    assert (blamed(result), "no longer" in result.stdout.str()) == ([], False)


def test_whichever_test_fills_a_cache_passes(run):
    code = """
    @functools.cache
    def client(name): return keep(make(name))

    def test_a(): client("a")
    def test_b(): client("a"), client("b")
    """
    run(code, flag=UPDATE)
    assert blamed(run(code, "-k", "test_b", flag=USE)) == []


@pytest.mark.parametrize(
    ("old", "new", "culprit", "errors"),
    [
        ('keep(make("b"))', 'keep(make("b")), keep(make("b"))', "test_b", ["fixture shared"]),
        ('keep(make("a"))', '[keep(make("a")) for _ in range(300)]', "test_a", ["test_a"]),
        ("pass", 'keep(make("c"))', "test_clean", ["fixture shared"]),
    ],
)
def test_a_leak_that_grows_or_spreads_fails(run, known, old, new, culprit, errors):
    result = run(SUITE.replace(old, new), flag=USE)
    assert blamed(result) == [f"ERROR {name}" for name in errors]
    result.stdout.fnmatch_lines([f"The baseline allows 3 of open from lab.make, *::{culprit}."])


def test_format_1_covers_any_number_but_only_in_its_own_test(run, known):
    known.write_text(FORMAT_1)
    code = SUITE.replace('keep(make("b"))', '[keep(make("b")) for _ in range(9)]')
    assert blamed(run(code.replace("pass", 'keep(make("c"))'), flag=USE)) == ["ERROR test_clean"]


def test_an_update_counts_the_entries_of_format_1_whose_tests_ran(run, known):
    known.write_text(FORMAT_1)
    run(SUITE, "-k", "test_b", flag=UPDATE)
    assert known.read_text() == FILE.replace('"count": 1},', '"count": null},')
    assert blamed(run(SUITE, flag=USE)) == []
    run(SUITE, flag=UPDATE)
    assert known.read_text() == FILE


def test_it_holds_in_another_checkout(pytester, monkeypatch):
    first = pytester.mkdir("first")
    (first / "pytest.ini").write_text(
        "[pytest]\nlifeguard_watch = fds\nlifeguard_baseline = k.json"
    )
    (first / "tests").mkdir()
    (first / "tests" / "test_it.py").write_text("def test_it(): open(__file__)")
    monkeypatch.chdir(first)
    assert pytester.runpytest_subprocess("--lifeguard-update-baseline").ret == 0
    monkeypatch.chdir(shutil.copytree(first, pytester.path / "second") / "tests")
    result = pytester.runpytest_subprocess()
    assert result.ret == 0
    result.stdout.fnmatch_lines(["1 of the 1 in *second?k.json leaked."])


def test_entries_that_no_longer_leak_are_reported_then_removed(run, known):
    mended = SUITE.replace('keep(make("b"))', "pass").replace("test_a", "test_renamed")
    mended = mended.replace('keep(make("a"))', "pass")
    mended = mended.replace('keep(make("shared"))', 'keep(__import__("lifeguard").Scope())')
    result = run(mended, flag=USE)
    result.stdout.fnmatch_lines(["3 no longer leak*", "- *test_a: open from lab.make", "- *_b: *"])
    run(mended, flag=UPDATE)
    entries = json.loads(known.read_text())["known"]
    assert [entry["function"] for entry in entries] == ["test_it.shared"]


@pytest.mark.parametrize("part", [["-k", "clean"], ["test_it.py::test_clean"], ["--collect-only"]])
def test_updating_from_a_part_keeps_the_rest(run, known, part):
    run(SUITE, *part, flag=UPDATE)
    assert known.read_text() == FILE


def test_a_failed_test_and_an_unwatched_kind_keep_their_entries(run, known):
    text = FILE.replace('test_a", "kind": "open"', 'test_a", "kind": "fd"')
    known.write_text(text)
    code = SUITE.replace('keep(make("b"))', "assert False").replace('keep(make("a"))', "pass")
    run(code, flag=UPDATE)
    assert known.read_text() == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_a_windows_editor_saves_it(run, known, encoding):
    known.write_text(FILE, encoding, newline="\r\n")
    assert blamed(run(SUITE, flag=USE)) == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FILE[:90], "not valid JSON*line 4*"),
        ("<<<<<<< HEAD\n" + FILE, "not valid JSON*line 1*"),
        (FILE.replace(": 2,", ": 3,"), "version 3, and needs a newer lifeguard*"),
        ('{"version": 1, "leaks": []}', "not a baseline"),
        (FILE.replace(": 1}", ': "1"}'), 'entry 1 must have*whole "count"*'),
        (FILE.replace('"kind"', '"kid"'), "entry 1 must have*"),
        (FILE.replace('"open"', '"fds"'), "entry 1 must have*fd, thread*"),
    ],
)
def test_a_damaged_one_is_named_and_never_overwritten(run, known, text, cause):
    known.write_text(text)
    result = run(SUITE, flag=UPDATE)
    assert (result.ret, known.read_text()) == (pytest.ExitCode.USAGE_ERROR, text)
    result.stderr.fnmatch_lines([f"ERROR: *known.json: *{cause}"])


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        (USE, "*known.json: No such file*add --lifeguard-update-baseline*"),
        (UPDATE.replace("=", "=missing/"), "*known.json: No such file or directory"),
        ("--lifeguard-update-baseline", "*needs --lifeguard-baseline=FILE"),
    ],
)
def test_a_missing_one_stops_the_run(run, flag, message):
    result = run(SUITE, flag=flag)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([message])
