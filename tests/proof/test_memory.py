"""The gate leaks no references, and its C passes under AddressSanitizer."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

import lifeguard
from tests.children import ROOT

from .checks import catch, require


@pytest.mark.skipif(not lifeguard.ACCELERATED, reason="Python counts its own references")
def test_no_path_through_the_gate_leaks():
    require("leaks")


def test_a_leak_would_be_seen():
    assert catch("leaks leaked_reference leaked_object").count("FAILED") == 2


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """Runs Python in a copy of the project whose gate is built with the sanitizer."""
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("needs gcc on Linux")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("gcc has no libasan")
    copy = tmp_path_factory.mktemp("sanitized")
    for name in ("lifeguard", "tests"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so"))
    gate = copy / "lifeguard" / "_gate"
    flags = "-shared -fPIC -g -O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    target = gate / f"_c{sysconfig.get_config_var('EXT_SUFFIX')}"
    include = sysconfig.get_path("include")
    sources = sorted(gate.glob("c/*.c"))
    subprocess.run(["gcc", *flags.split(), "-I", include, *sources, "-o", target], check=True)
    # A free-threaded interpreter needs its own allocator, whose blocks the sanitizer cannot see.
    allocator = "mimalloc_debug" if sysconfig.get_config_var("Py_GIL_DISABLED") else "malloc"
    env = {
        **os.environ,
        "ASAN_OPTIONS": "detect_leaks=0",  # CPython does not free all at exit
        "LD_PRELOAD": runtime,
        "LIFEGUARD_PURE": "0",
        "PYTHONMALLOC": allocator,
    }

    def python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=copy, env=env, capture_output=True, text=True, timeout=280
        )

    assert python("-c", "import lifeguard._gate._c as c; print(c.__file__)").stdout == f"{target}\n"
    return python


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "leaks",
        "machine --examples 30",
        "soak --seconds 3",
        "inject --intruder interrupt --intruder collect_leases --frames 1",
    ],
    ids=lambda command: command.split()[0],
)
def test_under_the_sanitizer(sanitized, command):
    result = sanitized("-m", "tests.proof", *command.split())
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.skipif(bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="not malloc")
def test_the_sanitizer_sees_the_gate_use_freed_memory(sanitized):
    code = """if True:
        import ctypes, lifeguard
        handle = lifeguard.Handle(value := object(), None)
        ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(id(value)))
        del value
        handle.lease().value
    """
    report = sanitized("-c", code).stderr
    assert "heap-use-after-free" in report and "_gate/c/" in report
