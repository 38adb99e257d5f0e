"""How far each race is explored.

`python -m tests.proof explore` can go further. Each extra preemption takes from ten to over a
hundred times as many schedules. Only `races/threads.py` uses the real cache of threads.
"""

import re

import pytest

from .checks import C_GATE, ONCE, TWIN, catch, require
from .races import RACES, caches, edges

pytestmark = ONCE


def _races_in(module):
    return [name for name, race in RACES.items() if race.__module__ == module.__name__]


EDGES, CACHES = _races_in(edges), _races_in(caches)

# With lifeguard's own, these have three threads or more, or else long ones. A second preemption
# costs from ten seconds to many minutes.
CROWDED = [
    "acall_against_close",
    "alarm_against_a_timer_that_is_leaving",
    "branch_against_cancel_hook",
    "call_against_close",
    "callbacks_that_overlap_after_close",
    "cancel_against_close",
    "cancel_hook_against_destructor",
    "cancel_hook_against_waiting_close",
    "cancelled_acall_against_its_start",
    "closes_that_cross",
    "destructor_against_an_errand_that_is_ending",
    "destructor_on_a_pool_against_its_close",
    "destructor_on_another_thread",
    "errand_against_the_owners_close",
    "failing_destructor_against_a_timeout",
    "keep_against_on_cancel",
    "lease_against_aclose",
    "lease_against_ashutdown",
    "locks_that_cross",
    "pool_that_its_own_task_closes",
    "release_against_the_exit_deadline",
    "release_against_timeout",
    "submit_against_the_pools_close",
    "submit_against_the_pools_shutdown",
    "two_closers_and_a_call",
    "two_releases_against_on_cancel",
    "waiter_against_a_deferred_destructor",
    "waiting_close_against_an_errand",
]
SMALL = [name for name in RACES if name not in CROWDED + CACHES]


def explore(names, bounds, gate=C_GATE):
    """Returns how many outcomes each race has."""
    report = require(f"explore {' '.join(names)} {bounds}", env=gate)
    assert list(report) == names
    return {name: int(line.split()[2]) for name, line in report.items()}


def test_the_small_races_with_one_preemption():
    outcomes = explore(SMALL, "--preemptions 1")
    assert outcomes["lease_against_close"] == 2  # refused, and let in


def test_the_crowded_races_with_one_preemption_and_no_detour():
    explore(CROWDED, "--preemptions 1 --detours 0")


def test_the_caches_races_with_no_preemption():
    explore(CACHES, "--preemptions 0")


def test_a_miss_does_not_spin_while_its_keys_old_row_is_being_removed():
    explore(["hit_against_evict"], "--preemptions 1 --detours 0")


def test_two_races_over_the_twin():
    explore(["lease_against_close", "on_cancel_against_close"], "--preemptions 2", TWIN)


DEPTHS = {
    "small": (SMALL, "--preemptions 2", C_GATE),
    "crowded": (CROWDED, "--preemptions 1", C_GATE),
    "caches": (CACHES, "--preemptions 1 --detours 0", C_GATE),
    "edges-twin": (EDGES, "--preemptions 2", TWIN),
    "others-twin": ([name for name in SMALL if name not in EDGES], "--preemptions 1", TWIN),
}


@pytest.mark.slow
@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("third", range(3))
def test_in_depth(depth, third):
    names, bounds, gate = DEPTHS[depth]
    explore(names[third::3], bounds, gate)


@pytest.mark.slow
@pytest.mark.parametrize("gate", [C_GATE, TWIN], ids=["default", "pure"])
def test_skipping_steps_without_a_conflict_loses_no_outcome(gate):
    names = "two_swaps detach_against_lease on_cancel_against_close need_against_the_users_close"
    outcomes = explore(names.split(), "--preemptions 1", gate)
    assert outcomes == explore(names.split(), "--preemptions 1 --every-step", gate)


def test_a_failing_schedule_replays():
    broken = "--break park_without_a_last_look"
    found = catch(f"explore lease_against_close_without_waiting {broken}")
    replay = re.search(r"python -m tests\.proof (replay .*)", found)[1]
    replayed = catch(f"{replay} {broken}")
    assert replayed.endswith(found)
    assert re.search(r"^0 ledger\.py", replayed, re.MULTILINE)
    assert re.search(r"^1 sweep\.py", replayed, re.MULTILINE)
