import re

import pytest

import lifeguard

from .checks import catch, require
from .races import RACES, edges

pytestmark = pytest.mark.skipif(
    not lifeguard.ACCELERATED, reason="each test chooses its gate, so once is enough"
)

EDGES = [name for name, race in RACES.items() if race.__module__ == edges.__name__]

# These have three threads or more, so each further preemption costs about thirty times as much.
CROWDED = [
    "branch_against_cancel_hook",
    "call_against_close",
    "cancel_against_close",
    "destructor_on_another_thread",
    "two_closers_and_a_call",
]
OTHERS = [name for name in RACES if name not in EDGES and name not in CROWDED]


def outcomes(report):
    return {name: line.split(", ")[1] for name, line in report.items()}


def test_every_race_with_one_preemption():
    names = EDGES + OTHERS
    assert list(require(f"explore --preemptions 1 {' '.join(names)}")) == names


def test_two_races_with_two_preemptions():
    report = require("explore lease_against_close on_cancel_against_close")
    assert outcomes(report)["lease_against_close"] == "2 outcomes"  # refused, and let in


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "preemptions"),
    [(EDGES, 3), (OTHERS, 2), (CROWDED, 1)],
    ids=["edges", "others", "crowded"],
)
@pytest.mark.parametrize("quarter", range(4))
def test_in_depth(names, preemptions, quarter):
    require(f"explore --preemptions {preemptions} {' '.join(names[quarter::4])}")


@pytest.mark.slow
def test_skipping_steps_without_a_conflict_loses_no_outcome():
    names = "two_swaps detach_against_lease on_cancel_against_close need_against_the_users_close"
    command = f"explore {names} --preemptions 1"
    assert outcomes(require(command)) == outcomes(require(f"{command} --every-step"))


def test_a_failing_schedule_replays():
    broken, env = "--break closed_check_before_admit", {"LIFEGUARD_PURE": "1"}
    found = catch(f"explore lease_against_close {broken}", env=env)
    replay = re.search(r"python -m tests\.proof (replay .*)", found)[1]
    replayed = catch(f"{replay} {broken}", env=env)
    assert replayed.endswith(found)
    assert re.search(r"^0 objects\.py", replayed, re.MULTILINE)
    assert re.search(r"^1 graph\.py", replayed, re.MULTILINE)
