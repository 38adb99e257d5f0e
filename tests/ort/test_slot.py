"""A Slot of sessions."""

import asyncio
import threading
import weakref

import numpy as np
import pytest
from onnxruntime.capi._pybind_state import InvalidProtobuf

import lifeguard
from lifeguard.ort import InferenceSession
from tests import children
from tests.ort.models import FEED, FOREVER, X, steps
from tests.ort.runs import native_session, until_running, with_threads
from tests.waiting import LIMIT, until


@pytest.fixture
def slot(slow):
    slot = lifeguard.Slot(slow)
    yield slot
    slot.close()


def test_a_call_on_a_session_gets_what_a_slot_would_give(slow):
    assert lifeguard.call(slow, lambda model: model.run(None, steps(1))) == [1]
    with pytest.raises(lifeguard.DeadlineError):
        lifeguard.submit(slow, lambda model: model.run(None, FOREVER), timeout=0.05).result(LIMIT)
    with pytest.raises(TypeError, match="private; run the session itself"):
        lifeguard.call(slow.handle, lambda model: model.run(None, steps(1)))


def test_a_lease_runs_one_version_in_every_way(slot, tiny):
    with slot.lease() as model:
        old = slot.swap(tiny)
        assert old.closed
        assert model.run(None, steps(1)) == [1]
        assert model.submit(None, steps(2)).result(LIMIT) == [2]
        assert asyncio.run(model.arun(None, steps(3))) == [3]
        with pytest.raises(lifeguard.DeadlineError):
            model.run(None, FOREVER, timeout=0.01)
        assert model.run(None, steps(4)) == [4]
    assert old.handle.destroyed
    with pytest.raises(lifeguard.ClosedError):
        model.run(None, steps(1))
    with slot.current() as session:
        np.testing.assert_array_equal(session.run(None, FEED)[0], 2 * X)


def test_a_run_outlives_the_slots_lease_and_a_swap_but_not_its_close(slot, slow, tiny):
    alive = native_session(slow)
    with slot.lease() as model:
        run = model.submit(None, FOREVER)
    until_running()
    slot.swap(tiny)
    assert not run.done()
    assert alive() is not None
    slot.close()
    assert type(run.exception(LIMIT)) is lifeguard.CallCancelledError
    assert alive() is None


def test_the_last_lease_on_a_loop_frees_the_old_version_elsewhere(slot, slow, tiny):
    deleted_on = []
    weakref.finalize(slow._sess, lambda: deleted_on.append(threading.current_thread()))

    async def main():
        with slot.lease() as model:
            slot.swap(tiny)
            await model.arun(None, steps(1))
        await asyncio.to_thread(until, lambda: deleted_on)

    asyncio.run(main())
    assert deleted_on != [threading.current_thread()]


def test_a_failed_load_leaves_the_old_version_serving(slot):
    with pytest.raises(InvalidProtobuf):
        slot.swap(InferenceSession(b"not a model", with_threads(2)))
    with slot.lease() as model:
        assert model.run(None, steps(3)) == [3]


SWAPS = """
    import itertools, threading
    import lifeguard
    from lifeguard.ort import InferenceSession
    from tests.ort import models, runs
    from tests.waiting import in_thread, until

    def load(version):
        session = InferenceSession(models.tiny(version), runs.with_threads(2))
        versions[version] = session, runs.native_session(session)
        return session

    def count_live_versions():
        for version, (session, native) in list(versions.items()):
            if session.handle.destroyed and native() is None:
                del versions[version]  # or the test's own records would grow
        return len(versions)

    def request():
        latest = 0
        while not stop.is_set():
            with slot.lease() as model:
                [first] = model.run(None, models.FEED)
                [second] = model.submit(None, models.FEED, timeout=60).result()
            assert first[0, 1] == second[0, 1] >= latest
            served.add(latest := float(first[0, 1]))

    def swap_under_load(count):
        stop.clear()
        callers = [in_thread(request) for _ in range(4)]
        for version in itertools.islice(numbers, count):
            slot.swap(load(version))
            count_live_versions()
        until(lambda: version in served)
        stop.set()
        for caller in callers:
            caller.result()
        until(lambda: count_live_versions() == 1)

    numbers, versions, served, stop = itertools.count(1), {}, set(), threading.Event()
    slot = lifeguard.Slot(load(0))
"""


def test_swaps_under_four_threads_fail_no_request_and_free_each_old_version():
    assert children.run_clean(SWAPS + "    swap_under_load(50); print(*versions)") == ["50"]


@pytest.mark.slow
def test_a_thousand_swaps_keep_no_memory():
    code = """
    for count in 200, 800:
        swap_under_load(count)
        until(lambda: threading.active_count() == 1)  # each has a stack and a heap
        print(runs.resident_bytes())
    """
    early, late = map(int, children.run_clean(SWAPS + code, timeout=200, env=children.UNPOISONED))
    assert late / early < 1.1


def test_a_slot_made_before_fork_serves_and_swaps_in_the_child(tiny_path):
    lines = children.run_clean(
        """
        import os, sys, warnings
        import numpy as np
        import lifeguard
        from lifeguard.ort import InferenceSession
        from tests.ort.runs import with_threads

        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        slot = lifeguard.Slot(InferenceSession(sys.argv[1], with_threads(2)))
        if pid := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        for _ in range(2):
            with slot.lease() as model:
                print(model.run(None, {"x": np.ones((1, 4), "f")})[0].sum())
            print(slot.swap(InferenceSession(sys.argv[1])).handle.destroyed)
        """,
        tiny_path,
    )
    assert lines == ["8.0", "True"] * 2
