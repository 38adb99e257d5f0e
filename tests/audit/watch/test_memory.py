import ctypes.util
import sys

import psutil
import pytest

from lifeguard._platform.stdlib import has_gil
from lifeguard.audit import LeakError, no_leaks
from lifeguard.audit._watch import heap
from tests.audit.watch.blocks import leaks_of, libc, told
from tests.children import run_clean


def test_the_size_is_what_stayed_and_no_line_is_blamed(later):
    with pytest.raises(LeakError, match=r"'native heap', 5\.0 MB") as caught:  # noqa: SIM117
        with no_leaks(watch=["memory"]):
            passing = libc.malloc(9_000_000)
            later(libc.free, libc.malloc(5_000_000))
            libc.free(passing)
    assert told(caught.value.leaks) == [("native heap", None)]


def test_the_threshold(later):
    with no_leaks(watch=["memory"]):
        later(libc.free, libc.malloc(3_000_000))
    with leaks_of("memory", memory_threshold="500kB"):
        later(libc.free, libc.malloc(600_000))
    with no_leaks(watch=["memory"], memory_threshold=9_000_000):
        later(libc.free, libc.malloc(8_000_000))


def test_garbage_is_no_leak():
    with no_leaks(watch=["memory"]):
        cycle = [bytearray(5_000_000)]
        cycle.append(cycle)
        del cycle


@pytest.mark.skipif(
    sys.version_info[:2] == (3, 12) or not has_gil(), reason="interned strings are never freed"
)
def test_the_table_of_interned_strings_is_no_leak():
    with no_leaks(watch=["memory"]):
        names = [sys.intern(f"name {number}") for number in range(400_000)]
        del names


def test_nested_blocks_report_once(later):
    with no_leaks(watch=["memory"]), leaks_of("memory"):
        later(libc.free, libc.malloc(5_000_000))


def test_no_trace_function_is_set():
    before = sys.gettrace(), sys.getprofile()
    with no_leaks(watch=["all"]):
        assert (sys.gettrace(), sys.getprofile()) == before


def test_statistics_that_are_dear_are_read_only_when_the_process_grows(monkeypatch, later):
    clock, heap_info = [0.0], psutil.heap_info

    def slow_heap_info():
        clock[0] += 1
        return heap_info()

    monkeypatch.setattr(psutil, "heap_info", slow_heap_info)
    monkeypatch.setattr(heap, "thread_time", lambda: clock[0])
    dear = heap.Heap(smallest=20_000_000)
    readings = clock[0]
    assert [dear.growth() for _ in range(50)] == [0] * 50
    assert clock[0] == readings
    later(libc.free, libc.malloc(200_000_000))
    assert dear.growth() == pytest.approx(200_000_000, rel=0.01)


@pytest.mark.parametrize("name", ["jemalloc", "tcmalloc_minimal"])
def test_another_allocator_is_refused(name):
    library = ctypes.util.find_library(name) or pytest.skip(f"needs lib{name}")
    code = """
    from lifeguard import LifeguardError
    from lifeguard.audit import no_leaks
    try:
        with no_leaks(watch=["memory"]): pass
    except LifeguardError as error:
        print("another allocator" in str(error))
    """
    assert run_clean(code, env={"LD_PRELOAD": library}) == ["True"]
