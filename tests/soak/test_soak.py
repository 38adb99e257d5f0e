import os
import re
from collections import Counter

import pytest

pytest.importorskip("anyio")
pytest.importorskip("trio")

from tests.soak import actions
from tests.soak.__main__ import play_round, soak


@pytest.mark.parametrize("seed", range(3), ids=["exit", "close", "shutdown"])
def test_a_short_round_of_the_soak(seed):
    wrong, counts = play_round(0.6, seed)
    assert not wrong, wrong
    assert counts.total() > 1


@pytest.mark.slow
@pytest.mark.parametrize(("pure", "seconds"), [("", 28), ("1", 12)], ids=["as built", "twin"])
def test_a_long_soak(pure, seconds):
    bad, totals = soak(seconds, seed=1, env={"LIFEGUARD_PURE": pure} if pure else None)
    assert not bad, "\n".join(bad)
    wanted = [action.__name__ for action in actions.OF_THREADS + actions.OF_TASKS]
    wanted += ["replace_the_world", "stopped", "cancelled tasks"]
    if hasattr(os, "fork"):
        wanted += ["interrupts"]
    assert not Counter(set(wanted)) - totals


@pytest.mark.parametrize(
    ("flaw", "complaint"),
    [
        ("no lease", "freed during a call|used after it was freed"),
        ("no lock", "too many threads are inside a lock"),
        ("no needs", "which depends on it"),
        ("no exit", "never freed"),
    ],
)
def test_control_the_soak_catches_a_broken_rule(flaw, complaint):
    rounds = (play_round(0.3, 3 * number, flaw) for number in range(20))
    assert re.search(complaint, next(wrong for wrong, _ in rounds if wrong))
