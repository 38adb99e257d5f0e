import json
import os
import py_compile
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

from tests.children import less_noise
from tests.ort import models
from tests.platforms import INTERRUPTED

CLEAN = "lifeguard: no leaks\n"
LEAKY = """
import lifeguard
db = lifeguard.Handle(1, print, name="db")
query = lifeguard.Handle(2, print, name="query", owner=db)
"""


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, code):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(textwrap.dedent(code))


def python(*args):
    command = [sys.executable, *args]
    return subprocess.run(command, input="typed", capture_output=True, text=True, timeout=60)


def lifeguard_run(*args):
    return python("-m", "lifeguard", "run", *args)


def assert_like_python(*args):
    theirs, ours = python(*args), lifeguard_run(*args)
    assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout)
    assert ours.stderr == theirs.stderr + CLEAN
    return ours


PROBE = """
import atexit, pickle, sys

class Local: ...

def show():
    main = sys.modules["__main__"]
    print(sys.argv, sys.path, __name__, __package__, __spec__ and __spec__.name)
    print(vars(main) is globals(), type(pickle.loads(pickle.dumps(Local()))), type(__loader__))

show()
print(__file__, sys.stdin.read(), type(__builtins__))
atexit.register(show)
"""


@pytest.mark.parametrize(
    "target", ["app/probe.py", "-m app.probe", "-m app", "app", "app.zip", "probe.pyc"]
)
def test_the_program_sees_what_python_would_show_it(target):
    write("app/probe.py", PROBE)
    write("app/__main__.py", PROBE)
    py_compile.compile("app/probe.py", "probe.pyc")
    with zipfile.ZipFile("app.zip", "w") as archive:
        archive.write("app/probe.py", "__main__.py")
    result = assert_like_python(*target.split(), "--strict", "-m", "--", "--re", "-h", "a b")
    assert result.returncode == 0


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(3)", 3),
        ("sys.exit('why')", 1),
        ("raise KeyError(1)", 1),
        ("def broken(:", 1),
        ("raise KeyboardInterrupt", INTERRUPTED),
    ],
)
def test_it_ends_as_python_would(ending, status):
    write("script.py", f"import sys\nprint('out')\n{ending}\n")
    assert assert_like_python("script.py").returncode == status


def test_leaks_are_listed_as_a_tree_and_then_destroyed():
    write("script.py", LEAKY)
    result = lifeguard_run("script.py")
    assert (result.returncode, result.stdout) == (0, "2\n1\n")
    assert result.stderr.splitlines() == [
        "lifeguard: 2 leaks:",
        "- open: 'db'",
        '  at script.py:3 in <module>: db = lifeguard.Handle(1, print, name="db")',
        "    - open: 'query'",
        "      at script.py:4 in <module>: " + LEAKY.splitlines()[3],
    ]


@pytest.mark.parametrize(
    ("ending", "options", "status"),
    [("", [], 1), ("db.close()", [], 0), ("exit(3)", [], 3), ("", ["--allow", "d?"], 0)],
)
def test_strict_fails_a_program_that_leaks(ending, options, status):
    write("script.py", LEAKY + ending)
    assert lifeguard_run("--strict", *options, "script.py").returncode == status


def test_threads_and_atexit_hooks_get_to_close_their_handles():
    code = """
    import atexit, threading, lifeguard
    first, second = lifeguard.Handle(1, print), lifeguard.Handle(2, print)
    threading.Thread(target=lambda: (threading.main_thread().join(), first.close())).start()
    atexit.register(second.close)
    """
    write("script.py", code)
    assert assert_like_python("script.py").stdout == "1\n2\n"


def test_child_processes_work_and_add_no_report():
    code = """
    import multiprocessing, os, sys

    def greet():
        print("spawned")

    if __name__ == "__main__":
        if hasattr(os, "fork"):
            if not os.fork():
                sys.exit()
            os.wait()
        multiprocessing.get_context("spawn").Process(target=greet).start()
    """
    write("script.py", code)
    assert assert_like_python("script.py").stdout == "spawned\n"


def test_the_report_goes_where_it_was_asked_for():
    write("script.py", LEAKY + "import os, sys; os.chdir('..'); sys.stderr = None")
    assert "2 leaks" in lifeguard_run("--report", "leaks.json", "script.py").stderr
    report = json.loads(Path("leaks.json").read_text())
    db, query = report["leaks"]
    assert (report["version"], query["owner"], query["where"]["line"]) == (1, "db", 4)
    lifeguard_run("--report=leaks.dot", "script.py")
    assert f"handle{query['id']} -> handle{db['id']};" in Path("leaks.dot").read_text()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("", "needs a script"),
        ("--report old.json missing.py", "cannot open 'missing.py': No such file"),
        ("--report new.json -m missing", "No module named missing"),
        ("--report missing/leaks.json script.py", "cannot write the report"),
        ("--report leaks.txt script.py", "must end in one of .json, .dot"),
    ],
)
def test_a_bad_command_is_one_line_and_changes_nothing(args, message):
    write("script.py", "print('ran')")
    write("old.json", "earlier")
    result = lifeguard_run(*args.split())
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert message in line
    assert sorted(os.listdir()) == ["old.json", "script.py"]
    assert Path("old.json").read_text() == "earlier"


def test_ort_audits_stock_sessions():
    Path("model.onnx").write_bytes(models.tiny())
    write("script.py", "import onnxruntime\nsession = onnxruntime.InferenceSession('model.onnx')")
    assert less_noise(lifeguard_run("script.py").stderr) == CLEAN
    assert "- open: 'model.onnx'\n  at script.py:2" in lifeguard_run("--ort", "script.py").stderr


WATCHED = """
import atexit, ctypes, logging, os, threading
from concurrent.futures import ThreadPoolExecutor
import numpy
from clients import Client

log = open("log", "w"); logging.basicConfig(filename="other")
atexit.register(log.close)
threading.Timer(0.01, int).start()
pool = ThreadPoolExecutor()
pool.submit(int)

client = Client()
fd = os.open(os.devnull, os.O_RDONLY)
ctypes.CDLL(None).malloc(5_000_000)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has every kind")
def test_watching_a_program_that_knows_nothing_of_lifeguard():
    write("app/script.py", WATCHED)
    write("app/clients.py", "class Client:\n    def close(self): pass")
    options = ["--strict", "--watch", "all", "--track", "clients.Client", "--report", "leaks.json"]
    assert lifeguard_run(*options, "app/script.py").returncode == 1
    leaks = json.loads(Path("leaks.json").read_text())["leaks"]
    assert [(leak["kind"], leak["where"] and leak["where"]["line"]) for leak in leaks] == [
        ("fd", 14),
        ("memory", None),
        ("instance", 13),
    ]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--watch=files", "cannot watch 'files'"),
        ("--track=os.Nothing", "cannot track 'os.Nothing'"),
    ],
)
def test_a_bad_watch_stops_the_run(option, message):
    write("script.py", "print('ran')")
    result = lifeguard_run(option, "script.py")
    assert (result.returncode, result.stdout, message in result.stderr) == (2, "", True)
