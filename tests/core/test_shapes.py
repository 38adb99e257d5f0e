"""Ten times the parts take at most 15 times the work, in every shape. Counted, never timed.

Calls are counted, so the gate's own share shows when these run on the Python twin.
"""

import json
import random
import tracemalloc
import weakref
from contextlib import suppress

import pytest

from lifeguard import Handle, Limit
from tests.children import run_clean
from tests.core import shapes
from tests.waiting import in_thread, until

CHILD = """
    import gc, json, sys
    from tests.core.shapes import SHAPES, chain, close

    def work(shape, n):
        calls = []
        sys.setprofile(lambda *_: calls.append(None))
        shape(n)
        sys.setprofile(None)
        return len(calls)

    def control(n):
        handles = chain(n)
        for _ in handles:
            [handle.closed for handle in handles]
        close(handles)

    gc.disable()
    for shape in SHAPES.values():
        shape(2)  # the first use of anything may import
    every = {**SHAPES, "control": control}
    print(json.dumps({name: work(shape, 100) / work(shape, 10) for name, shape in every.items()}))
"""


class Thing:
    pass


def test_no_shape_takes_more_work_than_its_size():
    growth = json.loads(*run_clean(CHILD, timeout=120))
    assert growth.pop("control") > 15
    assert growth.keys() == shapes.SHAPES.keys()
    assert {name: factor for name, factor in growth.items() if factor > 15} == {}


@pytest.mark.lifeguard(allow=["*"])  # an audit records each lease
def test_replaced_objects_take_no_room_in_each_lease():
    def peak(n):
        tracemalloc.start()
        try:
            shapes.SHAPES["kept object replaced under many leases"](n)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1000) < 15 * peak(100)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0), (1, 0, 2), (2, 0, 1)])
def test_a_replaced_object_lasts_exactly_as_long_as_the_leases_that_could_reach_it(order):
    with Handle(1, None) as handle:
        leases, alive = {}, []
        handle.keep("key", thing := Thing())
        for index in range(3):
            leases[index] = handle.lease()
            alive.append(weakref.ref(thing))
            handle.keep("key", thing := Thing())
        for index in order:
            leases.pop(index).release()
            reachable = [any(lease <= each for lease in leases) for each in range(3)]
            assert [each() is not None for each in alive] == reachable


def test_an_object_replaced_after_a_lease_has_left_the_line_outlives_that_lease():
    with Handle(1, None, lock=(limit := Limit(1))) as handle:
        first = handle.lease()
        waiter = in_thread(handle.lease)
        until(lambda: limit._waiting)
        branch = first.branch()  # newer than the lease in line, and held before it
        handle.keep("key", Thing())
        handle.keep("key", thing := Thing())
        alive = weakref.ref(thing)
        del thing
        first.release()
        branch.release()
        second = waiter.result()
        handle.keep("key", None)
        assert alive() is not None
        second.release()
        assert alive() is None


def test_a_need_that_a_recipient_already_has_still_reaches_the_end_of_a_longer_line(gone):
    with gone("document") as document:
        with gone("font") as font:
            page = gone("page")
            gone("first", needs=[font]).transfer(to=page)
            page.transfer(to=document)
            gone("second", needs=[font]).transfer(to=page)
            page.close()
        assert gone == []
    assert gone == ["document", "font"]


def test_a_kept_object_outlasts_whatever_frees_its_resource_after_random_transfers():
    for seed in range(200):
        assert freed_too_soon(random.Random(seed)) == [], seed


def freed_too_soon(rng):
    handles, recipient, alive, too_soon = [], {}, {}, []

    def destroy(index):
        for keeper, thing in alive.items():
            while keeper in recipient:
                keeper = recipient[keeper]
            if keeper == index and thing() is None:
                too_soon.append(index)

    for index in range(8):
        handles.append(Handle(index, destroy, needs=rng.sample(handles, min(index, index % 2))))
    for _ in range(25):
        one, other = rng.sample(range(8), 2)
        if rng.random() < 0.3:
            handles[one].keep("key", thing := Thing())
            alive[one] = weakref.ref(thing)
            del thing
        else:
            with suppress(ValueError):  # a cycle
                handles[one].transfer(to=handles[other])
                recipient[one] = other
    for handle in rng.sample(handles, 8):
        handle.close()
    assert all(handle.destroyed for handle in handles)
    return too_soon


def test_a_need_that_no_longer_depends_on_the_last_recipient_outlasts_it(gone):
    page, font = gone("page"), gone("font")
    with gone("document") as document, gone("sheet", owner=document) as sheet:
        page.transfer(to=document)
        font.transfer(to=page)
        gone("text", needs=[font]).transfer(to=page)
        font.transfer(to=sheet)
        with gone("other") as other:
            font.transfer(to=other)
        assert gone == []
    assert gone == ["sheet", "document", "other"]


def test_each_call_keeps_just_what_was_replaced_during_it_whatever_branches_it_takes():
    with Handle(1, None) as handle:
        for seed in range(100):
            rng = random.Random(seed)
            handle.keep("key", thing := Thing())
            alive, leases = [], []  # each lease with how many had been replaced as its call began
            for _ in range(30):
                step = rng.choice(["lease", "branch", "release", "replace"]) if leases else "lease"
                if step == "lease":
                    leases.append((handle.lease(), len(alive)))
                elif step == "branch":
                    trunk, began = rng.choice(leases)
                    leases.append((trunk.branch(), began))
                elif step == "release":
                    leases.pop(rng.randrange(len(leases)))[0].release()
                else:
                    alive.append(weakref.ref(thing))
                    handle.keep("key", thing := Thing())
                oldest = min((began for _, began in leases), default=len(alive))
                reachable = [index >= oldest for index in range(len(alive))]
                assert [each() is not None for each in alive] == reachable, seed
            for lease, _ in leases:
                lease.release()
