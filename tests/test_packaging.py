"""Installs the project as users do, and uses it from outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.children import ROOT

pytestmark = pytest.mark.slow

USE = """
import importlib.resources, lifeguard
with lifeguard.Handle(42, None) as handle, handle.lease() as value:
    print(value, lifeguard.ACCELERATED)
print(importlib.resources.files(lifeguard).joinpath("py.typed").is_file())
"""


def call(*command, cwd, **env):
    result = subprocess.run(
        command, cwd=cwd, env={**os.environ, **env}, capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    call("git", "clone", ROOT, clone, cwd=ROOT)
    call(sys.executable, "-m", "build", cwd=clone)
    (wheel,), (sdist,) = clone.glob("dist/*.whl"), clone.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


@pytest.mark.parametrize(
    ("source", "compiler"), [("wheel", "cc"), ("sdist", "cc"), ("git", "cc"), ("sdist", "false")]
)
def test_install(source, compiler, sources, tmp_path):
    call(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/lifeguard"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-cache-dir"]
    call(*pip, sources[source], cwd=tmp_path, CC=shutil.which(compiler))
    assert call(python, "-c", USE, cwd=tmp_path).split() == ["42", str(compiler == "cc"), "True"]

    drill = subprocess.run([command, "drill"], cwd=tmp_path, capture_output=True, text=True)
    assert drill.returncode != 0
    assert len(drill.stderr.splitlines()) == 1
    assert "[ort]" in drill.stderr
