"""Installs the project as users do, and uses it from outside the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.children import ROOT

pytestmark = pytest.mark.slow

USE = """
import importlib.resources, importlib.util, lifeguard, sys
assert lifeguard.__file__.startswith(sys.prefix)
with lifeguard.Handle(42, None) as handle, handle.lease() as value:
    print(value, lifeguard.ACCELERATED)
files = importlib.resources.files(lifeguard)
print(any(files.joinpath("ort/_runtime").glob("_run.*.so")), files.joinpath("py.typed").is_file())
print(importlib.util.find_spec("_lifeguard_pytest") is not None)
"""


def attempt(*command, cwd, **env):
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "LIFEGUARD_PURE")}
    return subprocess.run(
        command, cwd=cwd, env={**inherited, **env}, capture_output=True, text=True, timeout=280
    )


def call(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The wheel is built from the source distribution, so it shows that to be whole."""
    clone = tmp_path_factory.mktemp("clone")
    call("git", "clone", ROOT, clone, cwd=ROOT)
    call(sys.executable, "-m", "build", cwd=clone)
    (wheel,), (sdist,) = clone.glob("dist/*.whl"), clone.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}", "clone": clone}


def test_what_is_shipped(sources):
    with zipfile.ZipFile(sources["wheel"]) as wheel, tarfile.open(sources["sdist"]) as sdist:
        installed, source = wheel.namelist(), {each.partition("/")[2] for each in sdist.getnames()}
    tops = {name.partition("/")[0] for name in installed if ".dist-info/" not in name}
    assert tops == {"lifeguard", "_lifeguard_pytest.py"}
    assert not [name for name in installed if name.endswith((".c", ".h"))]
    tracked = call("git", "ls-files", "lifeguard", "tests", "docs", cwd=sources["clone"])
    assert set(tracked.splitlines()) <= source


@pytest.mark.parametrize(
    ("source", "compiler"), [("wheel", "false"), ("sdist", "false"), ("git", "cc")]
)
def test_install_and_drill(source, compiler, sources, tmp_path):
    call(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/lifeguard"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    call(*pip, "--no-cache-dir", sources[source], cwd=tmp_path, CC=shutil.which(compiler))
    compiled = str(source != "sdist")
    used = call(python, "-c", USE, cwd=tmp_path)
    assert used.split() == ["42", compiled, compiled, "True", "True"]

    refused = attempt(command, "drill", cwd=tmp_path)
    *warning, line = refused.stderr.splitlines()
    assert ("Python twin" in warning[0]) if source == "sdist" else not warning
    assert refused.returncode == 2 and "[ort]" in line

    call(*pip, "onnxruntime", cwd=tmp_path)
    report = call(command, "drill", "--trials", "1", cwd=tmp_path)
    assert "4 of 4 trials clean with lifeguard" in report
    assert ("pure Python gate" in report) == (source == "sdist")
