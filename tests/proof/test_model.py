import pytest

from .checks import TWINS, require


def test_random_histories():
    require("machine --examples 25")


@pytest.mark.slow
@TWINS
def test_many_random_histories(pure):
    require(f"machine --examples 150 --seed 1{pure}", env={"LIFEGUARD_PURE": pure})
