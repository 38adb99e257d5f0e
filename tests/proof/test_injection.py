import pytest

from .checks import TWINS, require
from .injection import INTRUDERS


def test_ctrl_c_at_every_line():
    names = "cancelled_lease locked_lease close_without_waiting close_that_defers child transfer"
    names += " transfer_from_a_closed_owner latecomer"
    report = require(f"inject {names} --intruder interrupt --frames 1")
    assert "0 places" not in report.values()


def test_a_collector_pass_at_every_line():
    names = "lease_on_a_new_thread close_of_a_scope"
    report = require(f"inject {names} --intruder collect_leases --frames 1")
    assert "0 places" not in report.values()


def test_a_signal_handlers_close_while_a_destructor_is_being_put_off():
    require("inject close_that_defers --intruder close_in_signal_handler --frames 2")


def test_ctrl_c_just_after_a_close_has_timed_out():
    require("inject close_that_times_out --intruder interrupt --frames 1")


def test_a_swap_on_a_short_stack_closes_the_old_version_or_changes_nothing():
    require("recurse swap")


def test_every_short_stack():
    require("recurse locked_lease last_lease_out")


@pytest.mark.slow
@TWINS
@pytest.mark.parametrize("intruder", INTRUDERS)
def test_each_intruder_at_every_line(intruder, pure):
    # What an interrupt does depends on the handlers above it, so it gets more stacks.
    frames = 3 if intruder == "interrupt" else 1
    command = f"inject --intruder {intruder} --frames {frames}"
    if pure == "1" and not intruder.startswith("interrupt"):
        command += " --within _gate"  # the lines above it are tried over the C gate
    assert "0 places" not in require(command, env={"LIFEGUARD_PURE": pure}).values()


@pytest.mark.slow
@TWINS
def test_the_exit_finishes_what_ctrl_c_cut_short(pure):
    require("inject --exit --frames 1", env={"LIFEGUARD_PURE": pure})


@pytest.mark.slow
@TWINS
def test_each_operation_on_every_short_stack(pure):
    require("recurse", env={"LIFEGUARD_PURE": pure})
