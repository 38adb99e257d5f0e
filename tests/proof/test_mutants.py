"""The controls: each check fails, and for the right reason, when a rule is broken."""

import pytest

from .checks import C_GATE, ONCE, TWIN, catch
from .mutants import MUTANTS

pytestmark = ONCE

CLAIMED_EARLY = "was claimed before its dependants"
CLAIMED_IN_USE = "was claimed while leased"
DISAGREES = "AssertionError"  # with the model; where first depends on the history
LOST_TASK = "the tasks that ran"
NOT_ONCE = "not reported exactly once"
ONE = "--preemptions 1 --detours 0"

# Each is a mutant, a command and a symptom.
OF_THE_TWIN = [
    ("no_drain", "soak", "was destroyed during a call"),
    ("dependants_tested_before_claim", "explore locked_child_against_owners_close", CLAIMED_EARLY),
    ("no_drain", "explore lease_against_close", CLAIMED_IN_USE),
    ("no_drain", "inject close_under_its_own_lease --intruder interrupt", "which is destroyed"),
    ("no_drain", "machine", DISAGREES),
    ("closed_check_before_admit", "explore lease_against_close", CLAIMED_IN_USE),
    ("leases_tested_before_claim", "explore child_against_owners_close", CLAIMED_IN_USE),
    ("owner_tested_before_link", "explore child_against_owners_close", CLAIMED_EARLY),
    ("cycle_tested_before_relink", "explore needs_that_cross", "the edges have a cycle"),
    ("parent_first", "explore dependant_against_its_needs_close", "not among its edge's"),
    ("parent_first", "machine", DISAGREES),
    ("claim_is_not_sole", "explore two_closers", CLAIMED_IN_USE),
    ("no_wake_up", "explore lease_against_close", "deadlock"),
    ("lock_always_has_room", "explore two_calls_for_the_last_place", "too many places taken"),
    ("replaced_need_goes_at_once", "explore replaced_need_against_call", "during a call"),
    ("replaced_need_goes_at_once", "machine", DISAGREES),
    ("callback_does_not_count", "explore callback_against_close", CLAIMED_IN_USE),
    ("callback_does_not_count", "machine", DISAGREES),
    ("done_under_a_callback", "explore callback_against_the_destructor", CLAIMED_IN_USE),
    ("freeing_after_fork", "machine", DISAGREES),
    ("collector_acts_during_its_pass", "inject lease --intruder collect_leases", "destroyed"),
]
OF_THE_POLICY = [
    ("no_closed_check", "soak", "a lease got in after close began"),
    ("sleep_without_a_last_look", "explore lease_against_close", "deadlock"),
    ("no_closed_check", "explore lease_against_close", "a lease got into a after close began"),
    ("no_closed_check", "machine", DISAGREES),
    ("no_hand_over", "inject close --intruder interrupt", "did not finish the job"),
    ("plain_finally", "inject swap --intruder interrupt", "the old version is open"),
    ("shared_status", "machine", DISAGREES),
    ("swap_closes_children_at_once", "explore swap_against_a_call_on_a_child", "'old part' is"),
    ("swap_closes_children_at_once", "machine", DISAGREES),
    ("on_cancel_left_armed", "explore on_cancel_against_release", "after its lease had ended"),
    ("cancel_outlasts_its_call", "explore deadline_against_return", "after its call had returned"),
    ("stop_tested_before_cover", "explore cancel_against_a_requests_lease", "deadlock"),
    ("park_without_a_last_look", "explore lease_against_close_without_waiting", "never destroyed"),
    ("destructor_inside_a_callback", "explore callbacks_that_overlap_after_close", "inside a"),
    (
        "errand_trusted_to_be_open",
        "explore destructor_against_an_errand_that_is_ending --preemptions 1",
        "c was never destroyed",
    ),
    ("search_before_listing", "explore closes_that_cross", "deadlock"),
    ("whoever_finds_a_cycle_fails", "explore closes_that_cross", "2 waits failed"),
    ("victim_chosen_by_the_clock", "explore closes_that_cross", "never finish"),
    ("cycle_believed_at_first_sight", "explore closes_that_only_seem_to_cross", "1 waits failed"),
    (
        "thread_leaves_without_a_last_look",
        "explore start_against_a_thread_that_is_leaving",
        LOST_TASK,
    ),
    ("refused_task_may_run", "explore failed_start_against_a_thread_that_comes_free", "'second'"),
    (
        "lane_left_without_a_last_look",
        "explore task_against_a_thread_that_leaves_its_lane",
        LOST_TASK,
    ),
    (
        "timer_leaves_without_a_last_look",
        "explore alarm_against_a_timer_that_is_leaving",
        LOST_TASK,
    ),
    ("timer_dozes_unannounced", "explore alarm_against_a_timer_that_is_dozing_off", "deadlock"),
    ("alarm_in_neither_table", "explore forget_against_the_timers_look", "forgotten alarm went"),
    (
        "cancelled_tested_before_start",
        "explore futures_cancel_against_its_start",
        "though cancelled",
    ),
    ("task_woken_before_its_outcome", f"explore lease_against_aclose {ONE}", "deadlock"),
    (
        "outcome_left_to_a_task_that_has_gone",
        "explore failing_destructor_against_a_cancelled_aclose",
        NOT_ONCE,
    ),
    (
        "room_given_before_it_is_free",
        f"explore release_against_a_wait_for_room {ONE}",
        "over the budget",
    ),
    ("release_wakes_no_load", f"explore release_against_a_wait_for_room {ONE}", "deadlock"),
    ("entry_closes_under_its_lease", f"explore hit_against_evict {ONE}", "'a0' is closed"),
    ("miss_sleeps_through_close", f"explore miss_against_the_caches_close {ONE}", "deadlock"),
    ("reload_keeps_the_old_version", f"explore hit_against_reload {ONE}", "deadlock"),
]
QUICK = OF_THE_TWIN[:2] + OF_THE_POLICY[:2]


def test_every_mutant_is_tried():
    assert {mutant for mutant, _, _ in OF_THE_TWIN + OF_THE_POLICY} == set(MUTANTS)


@pytest.mark.parametrize(
    ("mutant", "command", "symptom", "gate"),
    [
        pytest.param(
            *case,
            gate,
            id=f"{case[0]}-{case[1].split()[0]}",
            marks=[] if case in QUICK else [pytest.mark.slow],
        )
        for cases, gate in [(OF_THE_TWIN, TWIN), (OF_THE_POLICY, C_GATE)]
        for case in cases
    ],
)
def test_a_broken_rule_is_caught(mutant, command, symptom, gate):
    assert symptom in catch(f"{command} --break {mutant}", env=gate)
