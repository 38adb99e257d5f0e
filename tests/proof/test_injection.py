import pytest

from .checks import require
from .injection import INTRUDERS
from .operations import OPERATIONS

TWINS = pytest.mark.parametrize("pure", ["0", "1"], ids=["default", "pure"])


def test_ctrl_c_at_every_line():
    names = "cancelled_lease locked_lease last_lease_out close_that_times_out child"
    report = require(f"inject {names} --intruder interrupt")
    assert "0 places" not in report.values()


def test_a_collector_pass_at_every_line():
    names = "lease_on_a_new_thread close_of_a_scope"
    report = require(f"inject {names} --intruder collect_handles --intruder collect_leases")
    assert "0 places" not in report.values()


@pytest.mark.slow
@TWINS
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_intruder_at_every_line(name, pure):
    intruders = " ".join(f"--intruder {each}" for each in INTRUDERS if each != "fork")
    require(f"inject {name} {intruders}", env={"LIFEGUARD_PURE": pure})


@pytest.mark.slow
@TWINS
def test_a_fork_at_every_line(pure):
    names = "locked_lease cancelled_lease close_with_a_lock close_with_a_status"
    require(f"inject {names} --intruder fork", env={"LIFEGUARD_PURE": pure})


@pytest.mark.slow
@TWINS
def test_the_exit_finishes_what_ctrl_c_cut_short(pure):
    names = "lease guarded_call last_lease_out close close_that_waits shutdown"
    require(f"inject {names} --exit", env={"LIFEGUARD_PURE": pure})
