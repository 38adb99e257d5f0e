"""The gate is chosen at import, so the core's tests get a second process for the Python twin."""

import pytest

import lifeguard
from tests.children import run


@pytest.mark.skipif(not lifeguard.ACCELERATED, reason="this run is on the Python twin already")
@pytest.mark.parametrize("folder", ["core", "kinds", "proof"])
def test_python_twin(folder, tmp_path):
    options = ["-n0", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", f"tests/{folder}"]
    env = {"LIFEGUARD_PURE": "1", "PYTEST_ADDOPTS": ""}
    code = "import sys, pytest; sys.exit(pytest.main())"
    result = run(code, *options, env=env, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed" in result.stdout
