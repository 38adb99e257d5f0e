"""Each rule of the plugin, with the leak and its innocent look-alike."""

import gc
import json
import textwrap

import pytest

import lifeguard.audit._plugin.auditor  # noqa: F401  (pytester unloads what a run imports)
from tests import children
from tests.ort import models

LAB = """
import lifeguard

kept = []

def make(name, **options):
    return lifeguard.Handle(1, id, name=name, **options)

def session(name="session"):
    "Like an ONNX Runtime session, it may be dropped unclosed."
    return make(name, warn=False)

def keep(thing):
    kept.append(thing)
    return thing
"""
CLEAN_UP = """
import lab

def pytest_unconfigure():
    for thing in reversed(lab.kept):
        thing.release() if hasattr(thing, "release") else thing.close()
"""
OPTIONS = ["-p", "_lifeguard_pytest", "--strict-markers", "-Werror", "-rfE", "--assert=plain"]
HEAD = "import functools, logging, unittest, pytest\nfrom lab import *\n"


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs a test module, in this process unless it is `apart`.

    In this process, pytester and the outer run hold on to every exception and log record.
    """
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(lab=LAB)
    pytester.makeconftest(CLEAN_UP)

    def run(code, *args, flag="--lifeguard", apart=False):
        pytester.makepyfile(test_it=HEAD + textwrap.dedent(code))
        args = [*OPTIONS, *flag.split(), *args]
        if apart:
            return pytester.runpytest_subprocess(*args, timeout=120)
        return pytester.runpytest_inprocess(*args)

    return run


def blamed(result):
    """What the short summary lists, in order of name."""
    assert result.ret in (0, 1)
    lines = [line for line in result.outlines if line.startswith(("ERROR ", "FAILED "))]
    assert result.ret == bool(lines)
    return sorted(line.split(" - ")[0].replace("test_it.py::", "") for line in lines)


def test_it_is_inert_until_asked(run):
    code = """
    import sys

    @pytest.mark.lifeguard(allow=["other"])
    def test_leak():
        keep(make("db"))
        assert "lifeguard.audit" not in sys.modules
    """
    run(code, flag="", apart=True).assert_outcomes(passed=1)


def test_the_audit_alone_does_not_import_pytest():
    code = """
        import sys
        import lifeguard.audit
        with lifeguard.audit.no_leaks(watch=["temp"]):
            pass
        print("pytest" in sys.modules)
    """
    assert children.run_clean(code) == ["False"]


def test_one_leak_fails_the_test_that_made_it_once(run):
    result = run("""
    cache = []
    def test_before(): make("db").close()
    def test_leak(): cache.append(make("db"))
    def test_after(): pass
    def test_dropping_it_later(): cache.clear()
    def test_drop(): make("db")
    def test_cycle(): cycle = [make("db")]; cycle.append(cycle)
    def test_quiet_cycle(): cycle = [session()]; cycle.append(cycle)
    """)
    assert blamed(result) == ["ERROR test_cycle", "ERROR test_drop", "ERROR test_leak"]
    result.stdout.fnmatch_lines(
        [
            "lifeguard: 1 leak from this test:",
            "- open: 'db'",
            "  at lab.py:6 in make: return lifeguard.Handle(*",
            '  called from test_it.py:6 in test_leak: def test_leak(): cache.append(make("db"))',
        ],
        consecutive=True,
    )


def test_a_lease_is_charged_to_the_test_that_took_it(run):
    result = run("""
    db = keep(make("db"))
    def test_released():
        with db.lease(): pass
    def test_held(): keep(db.lease())
    def test_after(): pass
    """)
    assert blamed(result) == ["ERROR test_held"]


def test_a_function_fixture_is_judged_after_every_teardown(run):
    result = run("""
    @pytest.fixture
    def closed():
        with make("db") as db:
            yield db

    @pytest.fixture
    def owned(closed): return make("query", owner=closed)

    @pytest.fixture
    def unclosed(): return make("db")

    @pytest.fixture
    def late():
        yield
        keep(make("late"))

    def test_owned(owned, closed): keep(make("cursor", owner=closed))
    def test_unclosed(unclosed): pass
    def test_late(late): pass
    """)
    assert blamed(result) == ["ERROR test_late", "ERROR test_unclosed"]
    result.stdout.fnmatch_lines(["*function-scoped fixture 'unclosed':", "*fixture 'late':"])


def test_pytests_own_references_are_not_leaks(run):
    code = """
    @pytest.fixture
    def model():
        model = session()
        yield model
        logging.getLogger("it").warning("done with %s", model)

    @pytest.fixture(scope="module")
    def shared(): return session()

    def test_argument(model, shared): pass
    def test_lazy(request): request.getfixturevalue("model")
    def test_logged(): logging.getLogger("it").warning("%s", session())
    def test_kept(model): keep(model)

    def test_raises():
        model = session()
        with pytest.raises(KeyError) as caught:
            raise KeyError(model)

    class TestPlain:
        def setup_method(self): self.model = session()
        def test_attribute(self): self.other = session()

    class TestUnit(unittest.TestCase):
        def setUp(self): self.model = session()
        def test_attribute(self): pass
    """
    assert blamed(run(code, apart=True)) == ["ERROR test_kept"]


@pytest.mark.parametrize("scope", ["class", "module", "session"])
@pytest.mark.parametrize("closes", [True, False])
def test_a_wide_fixture_answers_for_itself(run, scope, closes):
    result = run(f"""
    @pytest.fixture(scope="{scope}", params=[1, 2])
    def early():
        with make("early"): yield

    @pytest.fixture(scope="{scope}")
    def model():
        model = keep(make("model"))
        yield model
        if {closes}: model.close()

    class TestIt:
        def test_lazily(self, request): request.getfixturevalue("model")
        def test_again(self, model, early): assert not model.closed
        def test_last(self): pass
    """)
    assert blamed(result) == ([] if closes else ["ERROR fixture model"])
    result.assert_outcomes(passed=4, errors=not closes)


def test_a_wide_fixture_is_one_error_however_often_it_is_set_up(run):
    result = run("""
    @pytest.fixture(scope="module", params=[1, 2, 3])
    def model(): keep(make("first"))

    def test_it(model): pass

    class TestOverride:
        @pytest.fixture(scope="class")
        @staticmethod
        def model(): keep(make("second"))

        def test_it(self, model): pass
    """)
    assert blamed(result) == ["ERROR fixture model"] * 2
    assert sorted(line for line in result.outlines if line.startswith("- open")) == [
        "- open: 'first'",
        "- open: 'second'",
    ]


def test_what_a_factory_makes_belongs_to_its_fixture(run):
    result = run("""
    @pytest.fixture(scope="module")
    def tidy():
        made = []
        yield lambda: made.append(make("tidy"))
        for each in made: each.close()

    @pytest.fixture(scope="module")
    def sloppy():
        yield lambda: keep(make("sloppy"))

    @pytest.fixture(scope="module")
    def plain(): return lambda: keep(make("the caller's to close"))

    def test_factories(tidy, sloppy): tidy(), sloppy()
    def test_plain(plain): plain()
    def test_last(): pass
    """)
    assert blamed(result) == ["ERROR fixture sloppy", "ERROR test_plain"]


def test_what_a_module_makes_on_import_is_nobodys(run, pytester):
    pytester.makepyfile(heavy="from lab import *\nkeep(make('a'))\ndef load(): keep(make('b'))")
    result = run("""
    keep(make("at collection"))
    def test_import(): import heavy
    def test_call(): import heavy; heavy.load()
    """)
    assert blamed(result) == ["ERROR test_call"]


def test_skipped_and_xfailed_tests_are_judged_and_a_failed_ones_leaks_are_listed(run):
    code = """
    @pytest.fixture(scope="module")
    def shared(): return session()

    @pytest.fixture(scope="module")
    def broken():
        db = make("db")
        raise OSError

    @pytest.fixture
    def model(): return session()

    def test_failed(model): db = make("db"); lease = db.lease(); assert False
    def test_next(): import gc; gc.collect()
    def test_skipped(): db = make("db"); pytest.skip()
    def test_broken(broken): pass

    @pytest.mark.xfail
    def test_xfailed(): db = make("db"); assert False

    def test_skipped_clean(model): pytest.skip()
    def test_last(shared): assert False
    """
    result = run(code, apart=True)
    assert blamed(result) == [
        *("ERROR test_broken", "ERROR test_skipped", "ERROR test_xfailed"),
        *("FAILED test_failed", "FAILED test_last"),
    ]
    result.stdout.fnmatch_lines(
        ["*_ test_failed _*", "*- left by the failed test -*", "*'db'*", "*_ test_last _*"]
    )


def test_a_second_attempt_does_not_hide_the_first_ones_leak(run, pytester):
    pytester.makepyfile(
        again="""
        from _pytest.runner import runtestprotocol

        def pytest_runtest_protocol(item, nextitem):
            runtestprotocol(item, False, nextitem)
            return runtestprotocol(item, True, nextitem)
        """
    )
    pytester.syspathinsert()
    code = """
    def test_first_time(): kept or keep(make("db"))
    def test_clean(): pass
    """
    assert blamed(run(code, "-p", "again")) == ["ERROR test_first_time"]


def test_the_tests_own_line_is_shown_however_deep_the_leak(run):
    result = run("""
    def down(depth): return down(depth - 1) if depth else make("db")
    def test_deep(): keep(down(20))
    """)
    result.stdout.fnmatch_lines(["  called from test_it.py:5 in test_deep: *"])


def test_a_failure_does_not_hide_a_wide_fixtures_leak(run):
    code = """
    @pytest.fixture(scope="session")
    def model(): keep(make("model"))

    def test_failed(model): assert False
    def test_never_run(): pass
    """
    assert blamed(run(code, "-x")) == ["ERROR fixture model", "FAILED test_failed"]


def test_a_leak_that_no_leaks_reported_is_not_reported_again(run):
    result = run("""
    import lifeguard

    def test_expected():
        with pytest.raises(lifeguard.audit.LeakError), lifeguard.audit.no_leaks():
            keep(make("db"))

    @lifeguard.audit.no_leaks()
    def test_decorated(): keep(make("db"))
    """)
    assert blamed(result) == ["FAILED test_decorated"]


CACHE = """
@functools.lru_cache
def load(name): return keep(make(name))

@pytest.fixture
def warm(): load("cache-2")

@pytest.mark.lifeguard(allow=["cache*"])
def test_marked(warm): load("cache-1")
def test_reused(): load("cache-1")
def test_unmarked(): load("cache-3")

@pytest.mark.lifeguard(allow=["cache*"])
def test_other(): load("other")
"""


@pytest.mark.parametrize(
    ("ini", "expected"),
    [
        ("", ["ERROR test_other", "ERROR test_unmarked"]),
        ("\n  unused\n  cache*", ["ERROR test_other"]),
        ("lab", []),
    ],
)
def test_allow_by_marker_and_by_ini(run, pytester, ini, expected):
    pytester.makeini(f"[pytest]\nlifeguard_allow = {ini}")
    assert blamed(run(CACHE)) == expected


def test_a_modules_marker_covers_its_fixtures(run):
    result = run("""
    pytestmark = pytest.mark.lifeguard(allow=["cache"])

    @pytest.fixture(scope="module")
    def model(): keep(make("cache"))

    @pytest.mark.lifeguard(allow=["other"])
    def test_both(model): keep(make("cache")), keep(make("other"))

    @pytest.mark.lifeguard(allow=["*"])
    def test_unrecorded():
        import lifeguard
        keep(make("any"))
        assert lifeguard.audit.snapshot().handles[-1].where is None
    """)
    assert blamed(result) == []


def test_a_bad_marker_is_an_error_of_that_test(run):
    result = run("""
    @pytest.mark.lifeguard(allow="cache*")
    def test_string(): pass

    @pytest.mark.lifeguard(alow=["cache*"])
    def test_typo(): pass

    def test_fine(): pass
    """)
    assert blamed(result) == ["ERROR test_string", "ERROR test_typo"]
    result.stdout.fnmatch_lines(["@pytest.mark.lifeguard: allow must be a list*", "*only allow=*"])


def test_a_clean_suite_collects_no_garbage(run):
    passes = []

    def count(phase, info):
        passes.append(phase)

    gc.callbacks.append(count)
    try:
        result = run("""
        @pytest.fixture
        def db():
            with make("db") as db: yield db

        @pytest.fixture
        def model(): return session()

        @pytest.mark.parametrize("number", range(20))
        def test_it(db, model, number): session()
        """)
    finally:
        gc.callbacks.remove(count)
    result.assert_outcomes(passed=20)
    assert passes.count("start") < 20


def test_an_unwritable_report_stops_the_run(run):
    result = run("def test_it(): pass", flag="--lifeguard-report=missing/report.json")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["ERROR: --lifeguard-report: cannot write*No such file*"])


def test_xdist_gives_the_same_verdicts_and_one_report(run, pytester):
    code = """
    @pytest.fixture(scope="session")
    def model(): return keep(make("model"))

    @pytest.mark.parametrize("number", range(8))
    def test_it(model, number):
        if number % 3 == 0: keep(make(f"db\\n{number}"))
    """
    outcomes = []
    for args in ([], ["-p", "xdist", "-n2"]):
        result = run(code, *args, flag="--lifeguard-report=report.json", apart=bool(args))
        report = json.loads((pytester.path / "report.json").read_text())
        leaks = [(e["test"], e["fixture"], e["name"], e["where"]["line"]) for e in report["leaks"]]
        outcomes.append((blamed(result), report["version"], leaks))
    tests = [(f"test_it.py::test_it[{n}]", None, f"db\n{n}", 6) for n in (0, 3, 6)]
    errors = ["ERROR fixture model", *(f"ERROR test_it[{n}]" for n in (0, 3, 6))]
    assert outcomes == [(errors, 1, [*tests, (None, "model", "model", 6)])] * 2


@pytest.mark.parametrize(
    "args",
    [[], pytest.param(["-p", "xdist", "-n1"], marks=pytest.mark.slow)],
    ids=["alone", "xdist"],
)
def test_stock_sessions_are_guarded_before_conftest_loads(run, pytester, args):
    (pytester.path / "model.onnx").write_bytes(models.tiny())
    pytester.makeconftest("""
    from onnxruntime import InferenceSession
    assert not InferenceSession("model.onnx").closed
    """)
    code = """
    from onnxruntime import InferenceSession

    @pytest.fixture
    def model(): return InferenceSession("model.onnx")

    def test_dropped(model): InferenceSession("model.onnx")
    def test_kept(): keep(InferenceSession("model.onnx"))
    """
    result = run(code, *args, flag="--lifeguard-ort", apart=True)
    assert blamed(result) == ["ERROR test_kept"]
    result.stdout.fnmatch_lines(["- open: 'model.onnx'", "  at test_it.py:10 in test_kept*"])
