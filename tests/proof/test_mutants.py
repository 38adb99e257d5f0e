"""The controls: each check fails, and for the right reason, when a rule is broken."""

import re

import pytest

from .checks import catch
from .mutants import MUTANTS

EARLY = "destroyed during a call|which is destroyed"

# The soak's timing is free, so it may first meet a later effect of the broken rule. A queued lease
# that gets in after close is never cancelled, and the closer hangs. A child whose owner is
# destroyed under a lease is leaked on purpose.
SOAK_LATE = "got in after close|NoneType|a thread hangs"
SOAK_EARLY = f"{EARLY}|NoneType|was never destroyed"

QUICK = [
    ("no_drain", "inject close_under_its_own_lease --intruder collect_handles", EARLY),
    ("no_closed_check", "soak --seconds 60", SOAK_LATE),
    ("parent_first", "inject close --intruder interrupt", "went before"),
    ("shared_status", "machine", "destroyed twice|which is destroyed|went before"),
    ("freeing_after_fork", "machine", "wrong destructors after fork"),
]
MORE = [
    ("no_drain", "machine", "did not wait|destroyed early|leases"),
    ("no_drain", "soak --seconds 60", SOAK_EARLY),
    ("no_drain", "explore lease_against_close", EARLY),
    ("no_closed_check", "explore lease_against_close", "got in after close|NoneType"),
    ("no_closed_check", "machine", "got in after close"),
    ("closed_check_apart_from_admission", "explore lease_against_close", f"{EARLY}|NoneType"),
    ("parent_first", "explore lease_against_owners_close", "went before|which is destroyed"),
    ("parent_first", "machine", "went before|order|destroyed early"),
    ("no_claim", "explore two_closers", "destroyed twice|not destroyed yet"),
    ("pin_ignores_claim", "explore child_against_owners_close", "went before"),
    ("no_wake_up", "explore lease_against_close", "deadlock"),
    ("on_cancel_left_armed", "explore on_cancel_against_release", "after its lease had ended"),
    ("lock_never_backs_off", "explore collection_against_locked_call", "without its lock"),
    ("plain_finally", "inject guarded_call close_with_a_lock --intruder interrupt", "interrupt"),
    ("no_hand_over", "inject close --intruder interrupt", "did not finish the job"),
    ("collector_acts_during_its_pass", "inject lease --intruder collect_leases", EARLY),
]


def test_every_mutant_is_tried():
    assert {mutant for mutant, _, _ in QUICK + MORE} == set(MUTANTS)


@pytest.mark.parametrize(
    ("mutant", "command", "symptom"),
    [pytest.param(*case, id=f"{case[0]}-{case[1].split()[0]}") for case in QUICK]
    + [
        pytest.param(*case, id=f"{case[0]}-{case[1].split()[0]}", marks=pytest.mark.slow)
        for case in MORE
    ],
)
def test_a_broken_rule_is_caught(mutant, command, symptom):
    # The C gate ends a collected lease after the pass by itself.
    env = {"LIFEGUARD_PURE": "1"} if mutant == "collector_acts_during_its_pass" else {}
    output = catch(f"{command} --break {mutant}", env=env)
    assert re.search(symptom, output), output
