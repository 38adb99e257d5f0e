"""What libraries start once and keep, against what they leak again and again."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.children import run_clean
from tests.ort import models

HEAD = """
import ctypes, sys
from lifeguard.audit import LeakError, _verdict, no_leaks

def audit(*calls):
    for call in calls:
        try:
            with no_leaks(watch=["all"]):
                call()
            print("clean")
        except LeakError as error:
            print(*(f"{leak.kind} {leak.detail}".strip() for leak in error.leaks))
"""
PACKAGE = """
import ctypes, os, queue, subprocess, threading

monitor = None
monitors, workers = [], []

def _start():
    thread = threading.Thread(target=threading.Event().wait, daemon=True)
    thread.start()
    return thread

def monitored():
    global monitor
    if monitor is None:
        monitor = _start(), os.pipe()

def leaky(): monitors.append(_start())
def handed_over(): return _start()
def read_own_data(): monitors.append(os.open(__file__, os.O_RDONLY))

jobs = queue.Queue()

def _work():
    while True:
        jobs.get().wait()
        jobs.task_done()

def at_once(size):
    for _ in range(size - len(workers)):
        workers.append(threading.Thread(target=_work, daemon=True))
        workers[-1].start()
    for job in [threading.Barrier(size)] * size:
        jobs.put(job)
    jobs.join()

children = []

def in_processes(size):
    while len(children) < size:
        children.append(subprocess.Popen("cat", stdin=-1, stdout=-1, bufsize=0))
    for child in children:
        child.stdin.write(b"x"), child.stdout.read(1)

def grow(): ctypes.CDLL(None).malloc(5_000_000)
def hoard(): monitors.extend(open(os.devnull) for _ in range(20))
"""


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site-packages").mkdir()
    return tmp_path / "site-packages"


@pytest.mark.parametrize("folder", ["site-packages", "checkout"])
def test_a_packages_global(tmp_path, folder):
    site = tmp_path / folder
    (site / "package").mkdir(parents=True)
    (site / "package" / "__init__.py").write_text(PACKAGE)
    code = """
sys.path.append(sys.argv[1])
import package
_verdict.GRACE = 0.01
audit(*[package.monitored] * 2, *[package.leaky] * 2, package.handed_over)
audit(package.grow)
audit(package.hoard)
for file in package.monitors[-20:]: file.close()
"""
    expected = ["clean", "clean", "clean", "thread", "thread", "memory 5.0 MB"]
    expected.append(" ".join(["fd"] * 20))
    assert run_clean(HEAD + code, site) == expected


def test_a_pool_that_grows_and_a_packages_own_file(site):
    (site / "package.py").write_text(PACKAGE)
    code = """
sys.path.append(sys.argv[1])
import package
audit(*(lambda size=size: package.at_once(size) for size in (1, 2, 4)))
audit(*(lambda size=size: package.in_processes(size) for size in (1, 2, 4)))
_verdict.GRACE = 0.01
audit(*[package.read_own_data] * 2)
for child in package.children: child.communicate()
"""
    assert run_clean(HEAD + code, site) == ["clean"] * 7 + ["fd"]


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
def test_a_native_librarys_threads(site):
    source = Path(__file__).with_name("pools.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-pthread", "-o", site / "pool.so", source], check=True
    )
    code = """
library = ctypes.CDLL(sys.argv[1])
audit(library.use_pool, library.use_pool, library.start_thread)
"""
    lines = run_clean(HEAD + code, site / "pool.so")
    assert lines == ["clean", "clean", "thread in pool.so"]


def test_first_imports_and_real_libraries(tmp_path):
    (tmp_path / "model.onnx").write_bytes(models.tiny())
    code = """
def multiply():
    import numpy as np
    np.ones((400, 400)) @ np.ones((400, 400))

def fork_then_multiply():  # OpenBLAS stops its pool at a fork, and starts it again when needed
    import os, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    os.waitpid(os.fork() or os._exit(0), 0)
    multiply()

def infer():
    import numpy as np, onnxruntime
    onnxruntime.InferenceSession(sys.argv[1]).run(None, {"x": np.ones((1, 4), np.float32)})

def standard():
    import asyncio, locale, socket, ssl, uuid
    asyncio.run(asyncio.to_thread(socket.getaddrinfo, "127.0.0.1", 80))
    ssl.create_default_context(), uuid.uuid4(), locale.setlocale(locale.LC_ALL, "C.UTF-8")

audit(multiply, fork_then_multiply, fork_then_multiply, infer, standard)
"""
    assert run_clean(HEAD + code, tmp_path / "model.onnx") == ["clean"] * 5
