import re

import pytest

from .checks import catch, require
from .races import RACES

# These have three threads or more, so each further preemption costs about fifty times as much.
CROWDED = ["two_closers_and_a_call", "destructor_on_another_thread"]


def outcomes(report):
    return {name: line.split(", ")[1] for name, line in report.items()}


def test_every_race_with_one_preemption():
    names = [name for name in RACES if name not in CROWDED]
    assert list(require(f"explore --preemptions 1 {' '.join(names)}")) == names


def test_two_races_with_two_preemptions():
    report = require("explore lease_against_close on_cancel_against_close")
    assert outcomes(report)["lease_against_close"] == "2 outcomes"  # refused, and let in


@pytest.mark.slow
@pytest.mark.parametrize("name", RACES)
def test_race_in_depth(name):
    require(f"explore {name} --preemptions {1 if name in CROWDED else 2}")


@pytest.mark.slow
def test_skipping_steps_without_a_conflict_loses_no_outcome():
    command = "explore two_swaps detach_against_lease on_cancel_against_close --preemptions 1"
    assert outcomes(require(command)) == outcomes(require(f"{command} --every-step"))
    command = "explore on_cancel_against_release branch_against_last_release"
    assert outcomes(require(command)) == outcomes(require(f"{command} --every-step"))


def test_a_failing_schedule_replays():
    broken = "--break closed_check_apart_from_admission"
    found = catch(f"explore lease_against_close {broken}")
    replay = re.search(r"python -m tests\.proof (replay .*)", found)[1]
    replayed = catch(f"{replay} {broken}")
    assert replayed.endswith(found)
    assert re.search(r"^0 .*admit|^0 _python\.py", replayed, re.MULTILINE)
    assert re.search(r"^1 close\.py", replayed, re.MULTILINE)
