"""The controls: each check fails, and for the right reason, when a rule is broken."""

import pytest

from .checks import catch
from .mutants import MUTANTS

CLAIMED_EARLY = "was claimed before its dependants"
CLAIMED_IN_USE = "was claimed while leased"
LATE = "a lease got in after close began"
DISAGREES = "AssertionError"  # with the model; where first depends on the history

QUICK = [
    ("no_drain", "soak", "was destroyed during a call"),
    ("no_closed_check", "soak", LATE),
    ("dependants_tested_before_claim", "explore locked_child_against_owners_close", CLAIMED_EARLY),
    ("no_hand_over", "inject close --intruder interrupt", "did not finish the job"),
]
MORE = [
    ("no_drain", "explore lease_against_close", CLAIMED_IN_USE),
    ("no_drain", "inject close_under_its_own_lease --intruder interrupt", "which is destroyed"),
    ("no_drain", "machine", DISAGREES),
    ("no_closed_check", "explore lease_against_close", "a lease got into a after close began"),
    ("no_closed_check", "machine", DISAGREES),
    ("closed_check_before_admit", "explore lease_against_close", CLAIMED_IN_USE),
    ("leases_tested_before_claim", "explore child_against_owners_close", CLAIMED_IN_USE),
    ("owner_tested_before_link", "explore child_against_owners_close", CLAIMED_EARLY),
    ("cycle_tested_before_relink", "explore needs_that_cross", "the edges have a cycle"),
    ("parent_first", "explore dependant_against_its_needs_close", "not among its edge's"),
    ("parent_first", "machine", DISAGREES),
    ("claim_is_not_sole", "explore two_closers", CLAIMED_IN_USE),
    ("no_wake_up", "explore lease_against_close", "deadlock"),
    ("lock_always_has_room", "explore two_calls_for_the_last_place", "too many places taken"),
    (
        "replaced_need_goes_at_once",
        "explore replaced_need_against_call",
        "during a call",
    ),
    ("replaced_need_goes_at_once", "machine", DISAGREES),
    ("callback_does_not_count", "explore callback_against_close", CLAIMED_IN_USE),
    ("callback_does_not_count", "machine", DISAGREES),
    ("freeing_after_fork", "machine", DISAGREES),
    ("shared_status", "machine", DISAGREES),
    ("swap_closes_children_at_once", "explore swap_against_a_call_on_a_child", "'old part' is"),
    ("swap_closes_children_at_once", "machine", DISAGREES),
    ("on_cancel_left_armed", "explore on_cancel_against_release", "after its lease had ended"),
    ("cancel_outlasts_its_call", "explore deadline_against_return", "after its call had returned"),
    ("stop_tested_before_cover", "explore cancel_against_a_requests_lease", "deadlock"),
    ("plain_finally", "inject swap --intruder interrupt", "the old version is open"),
    ("collector_acts_during_its_pass", "inject lease --intruder collect_leases", "destroyed"),
]


def test_every_mutant_is_tried():
    assert {mutant for mutant, _, _ in QUICK + MORE} == set(MUTANTS)


@pytest.mark.parametrize(
    ("mutant", "command", "symptom"),
    [
        pytest.param(*case, id=f"{case[0]}-{case[1].split()[0]}", marks=marks)
        for cases, marks in [(QUICK, []), (MORE, [pytest.mark.slow])]
        for case in cases
    ],
)
def test_a_broken_rule_is_caught(mutant, command, symptom):
    assert symptom in catch(f"{command} --break {mutant}", env={"LIFEGUARD_PURE": "1"})
