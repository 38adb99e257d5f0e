"""The gate is chosen at import, so the core's tests get a second process for the Python twin."""

import pytest

import lifeguard
from tests.children import run

_BINDING = ["callback", "guarded", "library", "pool", "sqlite", "status"]
AREAS = {
    "core": ["core"],
    "binding": [f"binding/test_{name}.py" for name in _BINDING],
    "serving": ["serving/test_adopt.py", "serving/test_slot.py"],
    "proof": ["proof"],
}


@pytest.mark.skipif(not lifeguard.ACCELERATED, reason="this run is on the Python twin already")
@pytest.mark.parametrize("area", AREAS)
def test_python_twin(area, tmp_path):
    options = ["-n0", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    options += [f"tests/{path}" for path in AREAS[area]]
    env = {"LIFEGUARD_PURE": "1", "PYTEST_ADDOPTS": ""}
    code = "import sys, pytest; sys.exit(pytest.main())"
    result = run(code, *options, env=env, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed" in result.stdout
