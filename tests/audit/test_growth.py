"""Which series of small steps in the heap are a leak."""

import random

import pytest

from lifeguard.audit._plugin.growth import Growth

MB = 1_000_000


def run(sizes, name="test_a.py::test_{}"):
    growth = Growth(4 * MB)
    for number, size in enumerate(sizes):
        growth.add(name.format(number), int(size * MB))
    return growth


def lost(growth):
    return sum(step.size for step in growth.recurring()) / MB


@pytest.mark.parametrize("seed", range(3))
def test_a_leak_in_some_tests_is_found_in_any_order(seed):
    sizes = [0.9] * 40 + [0.001] * 160
    random.Random(seed).shuffle(sizes)
    assert lost(run(sizes)) == 36


def test_many_small_leaks_add_up():
    assert lost(run([0.03] * 1000)) == 30


def test_a_leaking_function_is_found_among_clean_ones():
    growth = run([0.9] * 20, "test_a.py::test_leak[{}]")
    for number in range(200):
        growth.add(f"test_a.py::test_{number}", 0)
    assert lost(growth) == 18


def test_tables_that_fill_on_first_use_are_no_leak():
    sizes = [3 / rank for rank in range(1, 2000)]
    random.Random(0).shuffle(sizes)
    assert lost(run(sizes)) == 0


def test_a_cache_that_fills_and_stops_is_no_leak():
    assert lost(run([0.9] * 30 + [0] * 70)) == 0


def test_what_is_freed_later_is_no_leak():
    assert lost(run([0.9] * 100 + [-90])) == 0
    assert lost(run([2, -2] * 100)) == 0


def test_a_free_is_taken_from_the_step_of_its_size():
    assert [(step.test, step.size) for step in run([50, 10, -50]).large()] == [
        ("test_a.py::test_1", 10 * MB)
    ]
