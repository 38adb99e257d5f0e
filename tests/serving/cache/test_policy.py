import pytest

from benchmarks import traces
from lifeguard._serving.cache.policy import Policy


@pytest.mark.parametrize("burst", [1, 3])
@pytest.mark.parametrize("places", [4, 5, 8, 16])
def test_a_rotation_is_served_nearly_as_well_as_it_can_be(places, burst):
    trace = traces.rotation(places + 1, burst=burst)
    assert traces.lru(trace, places) == pytest.approx(1 - 1 / burst)
    assert traces.ours(trace, places) > traces.optimum(trace, places) - 0.02


@pytest.mark.parametrize("shift_every", [None, 500])
@pytest.mark.parametrize("keys, places", [(7, 3), (20, 5), (100, 16)])
def test_zipf_traffic_is_served_better_than_by_lru(keys, places, shift_every):
    trace = traces.zipf(keys, 5000, shift_every=shift_every)
    assert traces.lru(trace, places) < traces.ours(trace, places) < traces.optimum(trace, places)


def test_where_lru_is_the_better_guide_it_is_followed(monkeypatch):
    trace = traces.zipf(100, 10_000, exponent=1.5, shift_every=100)
    nearly_lru = traces.lru(trace, 16) - 0.005
    assert traces.ours(trace, 16) > nearly_lru
    monkeypatch.setattr(Policy, "_decide_trials", lambda self: None)
    assert traces.ours(trace, 16) < nearly_lru


def test_a_scan_displaces_no_favourite():
    favourites = traces.rotation(3, rounds=5)
    trace = [*favourites, *range(100, 110), *favourites]
    assert round(traces.ours(trace, 4) * len(trace)) == 2 * len(favourites) - 3


def test_history_is_bounded():
    policy = Policy()
    for key in range(10_000):
        policy.use(usage := policy.recall(key))
        policy.remember(key, usage, entries=4)
    assert sum(bool(policy.recall(key).last) for key in range(10_000)) == 256
