"""The plugin on suites that know nothing of lifeguard. Each runs in a process of its own."""

import json
import sys
import textwrap
from xml.etree import ElementTree

import pytest

from tests.audit.planted import LINES, PLANTED
from tests.audit.test_plugin import blamed
from tests.ort import models

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has every kind")

HEAD = """
import ctypes, mmap, os, socket, sqlite3, subprocess, sys, threading, time, unittest
import pytest
kept = []
libc = ctypes.CDLL(None)
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(code, *args, head=HEAD):
        pytester.makepyfile(test_it=head + textwrap.dedent(code))
        options = ["-p", "_lifeguard_pytest", "-rfE", "--assert=plain"]
        return pytester.runpytest_subprocess(*options, *args, timeout=120)

    return run


def test_one_flag_finds_seven_leaks_and_the_lines_of_all_but_memory(run, pytester):
    args = ["--lifeguard-watch=all", "--lifeguard-report=leaks.json", "--junitxml=junit.xml"]
    result = run(PLANTED, *args, head="")
    assert blamed(result) == sorted(f"ERROR {name}" for name in LINES)
    report = json.loads((pytester.path / "leaks.json").read_text())
    source = (pytester.path / "test_it.py").read_text().splitlines()
    placed = {name: line for name, line in LINES.items() if name != "test_malloc"}
    leaks = [leak for leak in report["leaks"] if leak["where"]]
    lines = {(e["test"], source[e["where"]["line"] - 1].strip()) for e in leaks}
    assert lines == {(f"test_it.py::{name}", line) for name, line in placed.items()}
    assert report["version"] == 1
    cases = ElementTree.parse(pytester.path / "junit.xml").iter("testcase")
    errors = {case.get("name"): case.findtext("error") for case in cases}
    assert all(line in errors[name] for name, line in placed.items())


def test_plain_lifeguard_watches_nothing(run):
    assert blamed(run(PLANTED, "--lifeguard", head="")) == []


def test_with_no_flag_nothing_of_lifeguard_is_imported(run):
    code = "def test_it(): assert not {'lifeguard', 'psutil'} & set(sys.modules)"
    run(code).assert_outcomes(passed=1)


def test_what_wider_fixtures_own_is_not_a_tests(run, pytester):
    (pytester.path / "model.onnx").write_bytes(models.tiny())
    code = """
    import http.client, http.server
    from concurrent.futures import ThreadPoolExecutor

    ON_IMPORT = ThreadPoolExecutor()

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    @pytest.fixture(scope="session")
    def address():
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            yield server.server_address
            server.shutdown()

    @pytest.fixture(scope="module")
    def client(address):
        client = http.client.HTTPConnection(*address)  # connects when it is first used
        yield client
        client.close()

    @pytest.fixture(scope="module")
    def pool():
        with ThreadPoolExecutor() as pool: yield pool

    @pytest.fixture(scope="module")
    def native():
        fd = libc.open(b"/dev/null", 0)
        yield bytearray(20_000_000)
        os.close(fd)

    @pytest.fixture(scope="module")
    def cache():
        cache = {}
        yield cache
        cache["db"].close(), cache["map"].close(), cache["child"].communicate()

    def test_keep_alive(client):
        client.request("GET", "/")
        assert client.getresponse().read() == b""

    def test_pools(pool): pool.submit(int).result(), ON_IMPORT.submit(int).result()
    def test_lazily(request): request.getfixturevalue("native")

    def test_cache(cache, tmp_path):
        cache["db"] = sqlite3.connect(tmp_path / "a.db")
        cache["child"] = subprocess.Popen("cat", stdin=subprocess.PIPE)
        cache["bytes"] = bytearray(5_000_000)
        with open(__file__, "rb") as file:
            cache["map"] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    class TestClass(unittest.TestCase):
        @classmethod
        def setUpClass(cls): cls.files = []
        @classmethod
        def tearDownClass(cls): cls.files.pop().close()
        def test_first(self): self.files.append(open(__file__))
        def test_second(self): pass

    def test_leak(client, pool, native, cache): kept.append(socket.socket())
    def test_last(): pass
    """
    assert blamed(run(code, "--lifeguard-watch=all", "-Werror")) == ["ERROR test_leak"]


def test_pytests_own_doings_are_not_leaks(run):
    code = """
    import logging

    @pytest.fixture
    def large(): return bytearray(9_000_000)

    def test_capture(capfd, tmp_path, large): print("text")
    def test_output(): print("x" * 5_000_000)
    def test_log(): logging.getLogger().warning("%s", "x" * 3_000_000)
    def test_import(): import numpy
    def test_ending(): threading.Thread(target=time.sleep, args=[0.05]).start()
    def test_cycle():
        cycle = [bytearray(9_000_000), mmap.mmap(-1, 10)]
        cycle.append(cycle)

    def test_failed(): file = open(__file__); assert False
    def test_after(): import gc; gc.collect()
    """
    args = ["--lifeguard-watch=all", "-p", "pytest_timeout", "--timeout=99", "-Werror"]
    assert blamed(run(code, *args, "--timeout-method=thread")) == ["FAILED test_failed"]


def test_memory_that_only_the_whole_run_shows(run, pytester):
    code = """
    @pytest.fixture(scope="module")
    def cache(): return []

    def test_cached(cache): cache.append(bytearray(20_000_000))
    def test_lost(cache): libc.malloc(7_000_000)

    @pytest.mark.parametrize("number", range(12))
    def test_call(number): libc.malloc(900_000)
    """
    flags = ["--lifeguard-watch=memory", "--lifeguard-baseline=known.json"]
    (pytester.path / "known.json").write_text('{"version": 2, "known": []}')
    result = run(code, *flags)
    assert blamed(result) == ["ERROR heap of test_lost", "ERROR the run"]
    result.stdout.fnmatch_lines(["- memory: 'native heap', 1?.? MB over 1? tests, the most in *"])
    assert blamed(run(code, *flags, "--lifeguard-update-baseline")) == []
    assert blamed(run(code, *flags)) == []
    assert blamed(run(code.replace("7_000_000", "25_000_000"), *flags)) != []


def test_a_wide_loop_a_faked_file_system_late_garbage_and_what_a_package_keeps(run, pytester):
    pytester.mkpydir("vendor").joinpath("__init__.py").write_text(
        "files = []\ndef read(path): files.append(open(path))"
    )
    code = """
    import asyncio, vendor

    @pytest.fixture(scope="module")
    def runner():
        with asyncio.Runner() as runner: yield runner

    def test_task(runner):
        runner.get_loop().create_task(asyncio.sleep(99))
        runner.run(asyncio.sleep(0))

    @pytest.fixture(scope="class")
    def faked():
        with pytest.MonkeyPatch.context() as patch:
            for module in list(sys.modules.values()):
                for name, value in list(getattr(module, "__dict__", {}).items()):
                    if value is LISTDIR[0]: patch.setattr(module, name, lambda path: [])
            yield

    LISTDIR = [os.listdir]

    class TestFaked:
        def test_faked(self, faked): assert os.listdir("/") == []

    class Client:
        def __del__(self): __import__("warnings").warn("unclosed client", ResourceWarning)

    def test_cycle(): client = Client(); client.itself = client
    def test_kept(): vendor.read(__file__)
    """
    result = run(code, "--lifeguard-watch=all")
    assert blamed(result) == ["ERROR test_task", "ERROR the run"]
    result.stdout.fnmatch_lines(["*= lifeguard: let pass*", "vendor kept fd (1): * in read"])


def test_a_baseline_from_two_workers_holds_in_one_process(run, pytester):
    pytester.mkpydir("vendor").joinpath("__init__.py").write_text(
        "files = []\ndef read(path): files.append(open(path))"
    )
    code = """
    import vendor

    @pytest.mark.parametrize("number", range(6))
    def test_read(number): vendor.read(__file__)
    """
    flags = ["--lifeguard-watch=fds", "--lifeguard-baseline=known.json"]
    run(code, *flags, "--lifeguard-update-baseline", "-p", "xdist", "-n2")
    known = json.loads((pytester.path / "known.json").read_text())["known"]
    assert (sum(entry["count"] for entry in known), blamed(run(code, *flags))) == (6, [])


def test_a_forked_child_answers_only_for_the_tests_that_it_begins(run):
    code = """
    @pytest.fixture(scope="module")
    def server():
        fd = libc.open(b"/dev/null", 0)
        yield
        if os.getpid() == parent: os.close(fd)

    parent = os.getpid()

    def test_fork(server):
        file = open(__file__)
        if os.fork():
            file.close()
            os.wait()
        else:
            kept.append(file)

    def test_in_child():
        if os.getpid() != parent: kept.append(socket.socket())
    """
    result = run(code, "--lifeguard-watch=all", "--capture=no")
    errors = [line.split()[1] for line in result.outlines if line.startswith("ERROR ")]
    assert (errors, result.ret) == (["test_it.py::test_in_child"], 0)  # the status is the parent's


def test_a_wide_fixtures_leak_is_in_the_junit_xml_under_xdist(run, pytester):
    code = """
    @pytest.fixture(scope="session")
    def server(): libc.open(b"/dev/null", 0), libc.malloc(5_000_000)

    @pytest.mark.parametrize("number", range(4))
    def test_it(server, number): pass
    """
    result = run(code, "--lifeguard-watch=fds,memory", "-p", "xdist", "-n2", "--junitxml=a.xml")
    assert blamed(result) == ["ERROR fixture server"]
    [suite] = ElementTree.parse(pytester.path / "a.xml").getroot()
    assert (suite.get("tests"), suite.get("errors")) == ("5", "1")
    text = suite.findtext("testcase[@name='fixture server']/error")
    assert "fd: '/dev/null'" in text and "5.0 MB" in text


def test_ini_options_and_markers(run, pytester):
    pytester.makeini("""
    [pytest]
    lifeguard_watch = fds, memory
    lifeguard_track = test_it.Client
    lifeguard_memory_threshold = 5MB
    lifeguard_allow = /dev/zero
    """)
    code = """
    class Client:
        def close(self): pass

    def test_tracked(): kept.append(Client())
    def test_by_ini(): kept.append(open("/dev/zero"))
    def test_small(): libc.malloc(3_000_000)
    def test_large(): libc.malloc(6_000_000)

    @pytest.mark.lifeguard(allow=["memory", "fds:/dev/n*", "*.Client"])
    def test_marked(): libc.malloc(6_000_000), kept.extend([open("/dev/null"), Client()])
    """
    assert blamed(run(code)) == ["ERROR test_large", "ERROR test_tracked"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--lifeguard-watch=files", "*cannot watch 'files': the kinds are *"),
        ("--lifeguard-watch=", "*given nothing to watch"),
        ("--lifeguard-track=os.Missing", "*cannot track 'os.Missing'*"),
    ],
)
def test_a_bad_flag_stops_the_run(run, flag, message):
    result = run("def test_it(): pass", flag)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([message])


def test_ort_is_guarded_when_a_conftest_loads_the_plugin(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (pytester.path / "model.onnx").write_bytes(models.tiny())
    pytester.makeconftest("pytest_plugins = ['_lifeguard_pytest']")
    code = (
        "import onnxruntime\ndef test_it(): kept.append(onnxruntime.InferenceSession('model.onnx'))"
    )
    pytester.makepyfile(test_it=HEAD + code)
    assert blamed(pytester.runpytest_subprocess("--lifeguard-ort", "-rE")) == ["ERROR test_it"]
