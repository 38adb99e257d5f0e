"""Leases and locks that need no option to be safe."""

import asyncio
import ctypes
import itertools
import shutil
import threading
import weakref
from functools import partial
from pathlib import Path

import pytest

import lifeguard
from lifeguard import (
    BusyError,
    ClosedError,
    Handle,
    Library,
    Limit,
    Lock,
    Scope,
    StatusKind,
    ThreadPool,
    adopt,
    guarded,
)
from tests.callers import Call
from tests.children import run
from tests.platforms import C_LIBRARY
from tests.waiting import LIMIT, in_thread, until

# Locks

CHILDREN = {
    "child": lambda owner: Handle(1, None, owner=owner),
    "through a scope": lambda owner: Handle(1, None, owner=Scope(owner=owner)),
    "transferred": lambda owner: [each := Handle(1, None), each.transfer(to=owner)][0],
    "adopted": lambda owner: adopt(lambda: [Handle(1, None)], owner=owner),
}


def waits_for(lock, handle):
    """Whether a lease on the handle has to wait while another thread has the lock."""
    with lock:
        lease = in_thread(lambda: handle.lease().release())
        until(lambda: lock._waiting or lease.done())
        has_waited = not lease.done()
    lease.result(LIMIT)
    return has_waited


@pytest.mark.parametrize("make", CHILDREN.values(), ids=CHILDREN)
def test_a_child_takes_its_owners_lock(make):
    with Handle(1, None, lock=(lock := Lock())) as owner:
        assert waits_for(lock, child := make(owner))
    assert child.closed


def test_a_childs_destructor_takes_its_owners_lock(gone):
    with Handle(1, None, lock=Lock()) as owner:
        with Call(owner), pytest.raises(BusyError, match="lock of 'child'"):
            gone("child", owner=owner).close(timeout=0.01)
        until(lambda: gone == ["child"])


def test_control_a_lock_of_its_own_a_limit_and_a_pool_are_not_passed_on():
    with Handle(1, None, lock=(lock := Lock())) as owner:
        assert not waits_for(lock, own := Handle(1, None, owner=owner, lock=Lock()))
        assert not waits_for(lock, pool := ThreadPool(1, owner=owner))
    assert own.closed and pool.closed
    with Handle(1, None, lock=(limit := Limit(1))) as owner, Handle(1, None, owner=owner) as child:
        assert not waits_for(limit, child)


@pytest.mark.parametrize("first", ["lease", "with"])
@pytest.mark.parametrize("second", ["lease", "with", "guarded", "branch", "callback"])
@pytest.mark.parametrize("around_the_loop", [False, True])
def test_a_lock_keeps_a_second_task_out(first, second, around_the_loop):
    def get_in():
        enter = {"lease": handle.lease, "with": lambda: lock, "branch": lambda: branch}.get(second)
        with pytest.raises(BusyError, match="alease"):
            (enter or partial(guarded(id), handle))().__enter__()
        done.set()

    async def other_task():
        get_in()

    async def main():
        nonlocal branch
        with handle.lease() if first == "lease" else lock, (again := handle.lease()):
            branch = again.branch()
            if second == "callback":
                asyncio.get_running_loop().call_soon(get_in)
                await asyncio.wait_for(done.wait(), LIMIT)
            else:
                await asyncio.create_task(other_task())
            branch.release()

    branch, done = None, asyncio.Event()
    with Handle(1, None, lock=(lock := Lock())) as handle, lock if around_the_loop else Scope():
        asyncio.run(main())


def test_a_tasks_close_runs_no_destructor_inside_another_tasks_lock(gone):
    async def close():
        gone("a", lock=lock).close()

    async def main():
        with lock:
            await asyncio.create_task(close())
            assert gone == []

    lock = Lock()
    asyncio.run(main())
    until(lambda: gone == ["a"])


# Leases


def rows(value):
    yield value


async def later(value):
    return value


async def stream(value):
    yield value


LAZY = {
    "generator": rows,
    "coroutine": later,
    "async generator": stream,
    "map": lambda value: map(str, [value]),
    "iter": lambda value: iter(lambda: value, None),
    "zip": lambda value: enumerate(zip("ab", rows(value), strict=False)),
    "itertools": lambda value: itertools.islice(itertools.chain("a", rows(value)), 2),
}
RUN = {
    "call": lifeguard.call,
    "submit": lambda handle, function: lifeguard.submit(handle, function).result(LIMIT),
    "guarded": lambda handle, function: guarded(function)(handle),
}


@pytest.mark.parametrize("make", LAZY.values(), ids=LAZY)
@pytest.mark.parametrize("call", RUN.values(), ids=RUN)
def test_a_result_that_would_run_after_its_lease_is_refused(call, make, gone):
    with gone("a") as handle:
        with pytest.raises(TypeError, match="after its lease has ended"):
            call(handle, lambda value: make(value))
        assert handle.leases == 0


@pytest.mark.parametrize("call", RUN.values(), ids=RUN)
def test_control_an_iterator_over_data_is_returned(call, gone):
    with gone("a") as handle:
        assert list(call(handle, lambda value: enumerate(iter(value)))) == [(0, "a")]


@pytest.mark.parametrize("owned", [False, True])
def test_a_branch_keeps_what_its_trunk_could_reach(owned, gone):
    with gone("a") as handle, gone("child", owner=handle) as child:
        handle.keep("buffer", old := threading.Event())
        old, trunk = weakref.ref(old), (child if owned else handle).lease()
        handle.keep("buffer", None)
        branch = trunk.branch().branch(handoff=True)
        trunk.release()
        assert old() is not None
        branch.release()
        assert old() is None


@pytest.fixture
def libc():
    with Library.wrap(ctypes.CDLL(C_LIBRARY)) as libc:
        yield libc


@pytest.mark.parametrize("wrap", [lambda free: free, partial, lambda free: free.__wrapped__])
def test_a_c_function_is_not_given_another_handle_to_free(libc, wrap):
    free = libc.function("free", None, [ctypes.c_void_p])
    with Handle(libc.function("malloc", ctypes.c_void_p, [ctypes.c_size_t])(8), free) as first:
        with pytest.raises(TypeError, match=r"share\(\)"):
            Handle(first, wrap(free))
        assert not first.closed


# Destructors


def test_a_destructor_may_call_a_library_that_is_closed_but_mapped(libc):
    def destroy(value):
        seen.extend([labs(value), libc.functions.abs(value)])
        seen.append(libc.function("abs", ctypes.c_int, [ctypes.c_int])(value))

    labs, seen = libc.function("labs", ctypes.c_long, [ctypes.c_long]), []
    handle = Handle(-3, destroy)
    libc.close()
    assert libc.destroyed
    with pytest.raises(ClosedError):
        labs(1)
    handle.close()
    assert seen == [3, 3, 3]


def test_a_value_that_comes_after_its_scope_has_gone_is_destroyed_and_not_leaked(gone):
    status = StatusKind(list, gone.append, len)
    with Scope() as outer:
        scope = Scope(owner=outer)
    with pytest.raises(ClosedError):
        Handle("late", lambda value, _: gone.append(value), owner=scope, status=status)
    assert gone == ["late", []]


def test_adopt_closes_its_result_if_the_owner_closes_meanwhile(gone):
    def factory():
        closers.append(in_thread(owner.close))
        until(lambda: owner.closed)
        return gone("part")

    owner, closers = gone("owner"), []
    with pytest.raises(ClosedError):
        adopt(factory, close=lambda _: gone.append("result"), owner=owner)
    closers[0].result(LIMIT)
    assert gone == ["part", "result", "owner"]


# The twin


@pytest.fixture
def unbuilt(tmp_path):
    """A copy of the package as an install with no compiler leaves it, and how to import that."""
    ignore = shutil.ignore_patterns("*.so", "*.pyd", "ort", "tf", "audit", "_cli")
    shutil.copytree(Path(lifeguard.__file__).parent, tmp_path / "lifeguard", ignore=ignore)
    code = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        sys.meta_path[:] = [each for each in sys.meta_path if "Editable" not in repr(each)]
        import lifeguard
        print(lifeguard.ACCELERATED)
    """
    return lambda pure: run(code, env={"LIFEGUARD_PURE": pure})


def test_falling_back_to_the_twin_warns_once_unless_it_was_asked_for(unbuilt):
    unasked, asked = unbuilt("0"), unbuilt("1")
    assert (unasked.stdout, asked.stdout, asked.stderr) == ("False\n", "False\n", "")
    assert unasked.stderr.count("RuntimeWarning: lifeguard is using its Python twin") == 1


def test_an_extension_that_will_not_load_is_an_import_error(unbuilt, tmp_path):
    from importlib.machinery import EXTENSION_SUFFIXES

    (tmp_path / "lifeguard" / "_gate" / f"_c{EXTENSION_SUFFIXES[0]}").write_bytes(b"damaged")
    assert "ImportError" in unbuilt("0").stderr
