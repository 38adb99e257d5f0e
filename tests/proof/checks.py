"""Running `python -m tests.proof` from a test."""

import pytest

import lifeguard
from tests import children

C_GATE, TWIN = {"LIFEGUARD_PURE": "0"}, {"LIFEGUARD_PURE": "1"}
ONCE = pytest.mark.skipif(
    not lifeguard.ACCELERATED, reason="it chooses its gate, so once is enough"
)
TWINS = pytest.mark.parametrize("pure", ["0", "1"], ids=["default", "pure"])


def attempt(command, **options):
    code = "import sys; from tests.proof.__main__ import main; sys.exit(main())"
    return children.run(code, *command.split(), **{"timeout": 280, **options})


def require(command, **options):
    """Every check must pass. Returns what each reports, by name."""
    result = attempt(command, **options)
    if result.returncode or result.stderr:
        pytest.fail(f"status {result.returncode}\n{result.stdout}\n{result.stderr}", pytrace=False)
    lines = [line.removeprefix("ok ") for line in result.stdout.splitlines()]
    assert lines
    return dict(line.rpartition(", ")[0].split(": ") for line in lines)  # without the time


def catch(command, **options):
    """The check must fail, and not by an error of its own. Returns its output."""
    result = attempt(command, **options)
    assert result.returncode == 1 and "FAILED" in result.stdout, result.stdout + result.stderr
    return result.stdout
