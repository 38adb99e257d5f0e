import pytest

from .checks import require


def test_random_histories():
    require("machine --examples 25")


@pytest.mark.slow
@pytest.mark.parametrize("pure", ["0", "1"], ids=["default", "pure"])
def test_many_random_histories(pure):
    require(f"machine --examples 400 --seed 1{pure}", env={"LIFEGUARD_PURE": pure})
