import sys

import numpy as np
import pytest

from lifeguard.audit import LeakError, no_leaks
from tests.audit.watch.blocks import leaks_of, libc, told

pytestmark = pytest.mark.skipif(sys.gettrace() is not None, reason="coverage has the trace hook")


def test_the_line_is_the_one_whose_memory_stayed(later):
    with pytest.raises(LeakError, match=r"'native heap', 3\.0 MB") as caught:  # noqa: SIM117
        with no_leaks(watch=["memory"]):
            passing = libc.malloc(9_000_000)
            kept = libc.malloc(3_000_000)
            libc.free(passing)
    libc.free(kept)
    assert told(caught.value.leaks) == [("native heap", "kept = libc.malloc(3_000_000)")]
    assert sys.gettrace() is None


def test_a_long_loop_of_small_leaks(later):
    def fill():
        blocks = []
        for _ in range(500):
            blocks.append(libc.malloc(20_000))
        return blocks

    with leaks_of("memory") as leaks:
        blocks = fill()
    for block in blocks:
        libc.free(block)
    assert told(leaks) == [("native heap", "blocks.append(libc.malloc(20_000))")]


def test_the_threshold(later):
    with no_leaks(watch=["memory"]):
        later(libc.free, libc.malloc(600_000))
    with leaks_of("memory", memory_threshold="500kB"):
        later(libc.free, libc.malloc(600_000))
    with no_leaks(watch=["memory"], memory_threshold=5_000_000):
        later(libc.free, libc.malloc(4_000_000))


def test_garbage_is_no_leak():
    with no_leaks(watch=["memory"]):
        cycle = [bytearray(5_000_000)]
        cycle.append(cycle)
        del cycle


def test_what_a_library_hands_over_is_the_callers():
    def make():
        return np.ones(1_000_000)

    with leaks_of("memory") as leaks:
        kept = make()
    assert (told(leaks), kept.nbytes) == ([("native heap", "return np.ones(1_000_000)")], 8e6)


def test_nested_blocks_report_once(later):
    with no_leaks(watch=["memory"]), leaks_of("memory"):
        later(libc.free, libc.malloc(3_000_000))


def test_a_debuggers_trace_function_is_left_in_place(later):
    def trace(*event):
        pass

    sys.settrace(trace)
    later(sys.settrace, None)
    with leaks_of("memory") as leaks:
        later(libc.free, libc.malloc(3_000_000))
    assert (sys.gettrace(), told(leaks)) == (trace, [("native heap", None)])
