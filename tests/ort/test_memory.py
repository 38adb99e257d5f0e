"""After a close, or once the runs have stopped, at most 10 MB more stays resident."""

import platform
import textwrap

import pytest

from tests import children
from tests.ort import models

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="about glibc's heap")

SETUP = """
import sys
from pathlib import Path
import numpy
from lifeguard.ort import InferenceSession, Runtime
from tests.ort import models, runs
from tests.waiting import in_thread, until

folder = Path(sys.argv[1])
runtime = Runtime(threads=1)
load = runtime.session if sys.argv[2] == "Runtime" else InferenceSession
numpy.empty(30 << 20, "b")  # as in any program, glibc now keeps freed blocks of up to this size
load(models.tiny()).close()
start, pins = runs.resident_bytes(), []

def use(name):
    session = load(folder / name)
    session.run(None, models.ZERO)
    pins.append(bytearray(5000))
    return session

def report():
    print((runs.resident_bytes() - start) >> 20)
"""


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    large = models.layers(400)
    (folder / "large").write_bytes(large)
    (folder / "invalid").write_bytes(large.replace(b"Add", b"Bad"))
    (folder / "one weight").write_bytes(models.layers(1, 6_000_000))
    (folder / "small").write_bytes(models.layers(5))
    models.save_external(large, folder / "external")
    (folder / "wide").write_bytes(models.wide())

    def kept(kind, body):
        code = SETUP + textwrap.dedent(body) + "runtime.close()"
        # Each arena costs up to half a megabyte for good, and glibc would make 8 for each core.
        env = {**children.UNPOISONED, "MALLOC_ARENA_MAX": "8"}
        return [int(line) for line in children.run_clean(code, folder, kind, env=env)]

    return kept


def test_control_malloc_trim_alone_leaves_what_another_thread_allocated():
    code = """
        import ctypes, psutil
        from tests.waiting import in_thread

        bytearray(30 << 20)
        start = psutil.Process().memory_info().rss
        in_thread(lambda: len(bytearray(b"x") * (24 << 20))).result()
        ctypes.CDLL(None).malloc_trim(0)
        print((psutil.Process().memory_info().rss - start) >> 20)
    """
    [kept] = children.run_clean(code, env=children.UNPOISONED)
    assert int(kept) > 20


def test_a_small_top_comes_back_though_holes_lie_below_it():
    code = """
        from lifeguard._platform.heap import Footprint
        from tests.ort.runs import resident_bytes
        from tests.waiting import in_thread

        def load():
            footprint = Footprint()
            footprint.settle(100 << 20)
            weights, pins = [], []
            for _ in range(8):
                weights.append(b"x" * 2_900_000)
                pins.append(b"x" * 200_000)
            weights += [b"x" * 2_900_000 for _ in range(2)]
            return footprint, weights, pins

        bytearray(3 << 20)  # glibc now keeps blocks of that size, and a top of twice as much
        in_thread(int).result()
        start = resident_bytes()
        footprint, weights, pins = in_thread(load).result()
        weights.clear()
        footprint.give_back()
        print(resident_bytes() - start - sum(map(len, pins)))
    """
    [kept] = children.run_clean(code, env=children.UNPOISONED)
    assert int(kept) < 1_500_000


def test_another_close_may_come_while_one_measures_the_heap():
    code = """
        from lifeguard._platform import heap

        first, second = heap.Footprint(), heap.Footprint()
        first.settle(100 << 20)
        resident = heap._resident

        def interrupted():  # reading the figure lets other threads run
            heap._resident = resident
            second.settle(100 << 20)
            second.give_back()
            return resident()

        heap._resident = interrupted
        first.give_back()
        print(heap._resident is resident)
    """
    assert children.run_clean(code) == ["True"]


@pytest.mark.parametrize(
    "kind", ["InferenceSession", pytest.param("Runtime", marks=pytest.mark.slow)]
)
def test_memory_comes_back(kept, kind):
    body = """
        for name in "one weight", "large", "external":
            use(name).close()
            report()
        in_thread(use, "large").result().close()
        report()
        for session in [use("small") for _ in range(80)]:
            session.close()
        report()
    """
    levels = kept(kind, body)
    assert len(levels) == 5 and max(levels) <= 10, levels


@pytest.mark.parametrize("kind", ["InferenceSession", "Runtime"])
def test_the_error_of_a_failed_load_keeps_neither_its_memory_nor_the_model(kept, kind):
    # The bytes stay alive throughout. They are the caller's, and glibc may keep them once freed.
    body = """
        model = (folder / "invalid").read_bytes()
        start, references = runs.resident_bytes(), sys.getrefcount(model)
        try:
            load(model)
        except Exception as error:
            pins.append(error)
        report()
        print(len(pins))
        print(sys.getrefcount(model) - references)
    """
    level, errors, references = kept(kind, body)
    assert level <= 10 and errors == 1 and references == 0


@pytest.mark.parametrize("kind", ["InferenceSession", "Runtime"])
def test_a_session_at_rest_keeps_nothing_of_past_runs(kept, kind):
    body = """
        session = load(folder / "wide").share()
        if not hasattr(InferenceSession, "create_ortvalue_from_shape_and_type"):
            session.run(None, models.widen(1))  # an older onnxruntime keeps its first tensor
        for megabytes in 20, 100:  # under and over the size up to which glibc keeps what is freed
            feed = models.widen(megabytes)
            pins += [run.result() for run in [session.submit(None, feed) for _ in range(3)]]
            report()
            until(lambda: runs.resident_bytes() - start < 10 << 20)
    """
    assert min(kept(kind, body)) >= 20


def test_an_output_keeps_only_its_own_bytes(kept):
    body = """
        import onnxruntime

        def outputs(session):
            feed, binding = models.widen(100), session.io_binding()
            values = {key: onnxruntime.OrtValue.ortvalue_from_numpy(feed[key]) for key in feed}
            for name, value in values.items():
                binding.bind_ortvalue_input(name, value)
            binding.bind_output("y")
            session.run_with_iobinding(binding)
            ways = session.run(None, feed), session.run_with_ort_values(None, values)
            return [*ways, binding.copy_outputs_to_cpu(), binding.get_outputs()]

        with load(folder / "wide") as session:
            pins.append(outputs(session))
        report()
        pins.append(onnxruntime.InferenceSession(folder / "wide").run(None, models.widen(100)))
        report()
    """
    guarded, stock = kept("InferenceSession", body)
    assert guarded <= 10 and stock >= 90


@pytest.mark.slow
def test_replaced_and_freed_sessions_come_back_too(kept):
    body = """
        session = use("large")
        report()
        for _ in range(4):
            session.set_providers(["CPUExecutionProvider"])
        report()
        session._sess = None
        report()
    """
    loaded, reloaded, freed = kept("InferenceSession", body)
    assert loaded > 30 and reloaded <= loaded + 10 and freed <= 10
