"""Runs code that may crash or hang in a child process, on a poisoned heap."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# Freed memory is overwritten at once, so that a use after free cannot pass unnoticed.
POISON = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
# For a child that measures its memory. On a poisoned heap, lifeguard leaves the arenas' tops alone.
UNPOISONED = dict.fromkeys(POISON, "")

# PRELUDE keeps a crash from leaving a core file or opening a dialog. SEGFAULT is its status.
if sys.platform == "win32":
    PRELUDE = "import ctypes; ctypes.windll.kernel32.SetErrorMode(3); del ctypes\n"
    SEGFAULT = 0xC0000005

    def _kill_with_its_children(child):
        subprocess.run(["taskkill", "/f", "/t", "/pid", str(child.pid)], capture_output=True)
        child.kill()

else:
    PRELUDE = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); del resource\n"
    SEGFAULT = -signal.SIGSEGV

    def _kill_with_its_children(child):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


def run(code, *args, timeout=60, env=None):
    """Run `code` and return the CompletedProcess. A hang raises subprocess.TimeoutExpired."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), *map(str, args)]
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env={**os.environ, **POISON, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as child:
        try:
            stdout, stderr = child.communicate(timeout=timeout)
        except BaseException:
            _kill_with_its_children(child)
            raise
    return subprocess.CompletedProcess(command, child.returncode, stdout, less_noise(stderr))


def less_noise(stderr):
    """Without the line that onnxruntime prints under Wine, where it finds no display adapter."""
    return stderr.replace("Failed to create DXGI factory.\n", "")


def run_clean(code, *args, **options):
    """Run `code`, require status 0 and an empty stderr, and return its lines of output."""
    result = run(code, *args, **options)
    if result.returncode or result.stderr:
        pytest.fail(f"status {result.returncode}\n{result.stdout}\n{result.stderr}")
    return result.stdout.splitlines()
