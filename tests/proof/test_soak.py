import sysconfig

import pytest

from tests import children

from .checks import TWINS, require


def test_a_short_soak():
    require("soak --seconds 0.5")


@pytest.mark.slow
@TWINS
def test_a_long_soak(pure):
    require("soak --seconds 4 --seed 1", env={"LIFEGUARD_PURE": pure})


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="has a GIL anyway")
def test_the_soak_runs_without_the_gil():
    code = "import sys, tests.proof.soak; print(sys._is_gil_enabled())"
    assert children.run_clean(code) == ["False"]
