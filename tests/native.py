"""Builds the tests' small C libraries."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def build(source, folder):
    """Compile `source` into a shared library in `folder`, and return its path.

    Under Wine or QEMU no compiler runs, so LIFEGUARD_TEST_LIBRARIES names a folder of ready ones.
    """
    windows = sys.platform == "win32"
    target = Path(folder, f"lib{source.stem}.{'dll' if windows else 'so'}")
    if ready := os.environ.get("LIFEGUARD_TEST_LIBRARIES"):
        return Path(shutil.copy(Path(ready, target.name), target))
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    flags = ["-shared", "-pthread", "-static" if windows else "-fPIC"]
    subprocess.run(["cc", *flags, "-o", target, source], check=True)
    return target
