import asyncio
import copy
import ctypes
import gc
import math
import pickle
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import cffi
import pytest

import lifeguard
from lifeguard import BusyError, ClosedError, Handle, Scope
from tests.callers import Call
from tests.children import run_clean
from tests.waiting import LIMIT


class Thing:
    pass


def test_life_of_a_handle(gone):
    with gone("a") as handle:
        assert (handle.closed, handle.destroyed, handle.forked) == (False, False, False)
        assert (handle.name, handle.refs, handle.leases) == ("a", 1, 0)
        assert repr(handle) == "<Handle 'a' open>"
    assert (handle.closed, handle.destroyed, handle.refs) == (True, True, 0)
    handle.close()
    assert gone == ["a"]
    with pytest.raises(ClosedError, match="'a' is closed"):
        handle.lease()


def test_default_names_differ():
    with Handle(1, None) as first, Handle(1, None) as second:
        assert first.name.startswith("int#")
        assert first.name != second.name


def test_zero_is_a_value(gone):
    Handle(0, gone.append).close()
    assert gone == [0]


@pytest.mark.parametrize(
    "null",
    [
        None,
        ctypes.c_void_p(),
        ctypes.c_char_p(),
        ctypes.POINTER(ctypes.c_int)(),
        ctypes.CFUNCTYPE(None)(),
        cffi.FFI().NULL,
    ],
    ids=lambda null: type(null).__name__,
)
def test_null_is_refused(null, gone):
    with pytest.raises(ValueError, match="NULL"):
        Handle(null, gone.append)
    assert gone == []


def test_ctypes_pointer_is_copied_with_its_type(gone):
    class Db(ctypes.c_void_p):
        pass

    out = Db(8)
    handle = Handle(out, gone.append)
    out.value = 16
    handle.close()
    assert [(type(value), value.value) for value in gone] == [(Db, 8)]


def test_copied_pointer_keeps_its_target():
    target = ctypes.c_int(7)
    alive = weakref.ref(target)
    with Handle(ctypes.pointer(target), None) as handle:
        del target
        assert alive() is not None
        with handle.lease() as pointer:
            assert pointer[0] == 7


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"destroy": 3}, TypeError),
        ({"destroy": asyncio.sleep}, TypeError),
        ({"owner": object()}, TypeError),
        ({"owner": types.SimpleNamespace(handle=3)}, TypeError),
        ({"needs": [3]}, TypeError),
        ({"needs": None}, TypeError),
        ({"name": 3}, TypeError),
        ({"cancel": 3}, TypeError),
        ({"lock": object()}, TypeError),
        ({"status": object()}, TypeError),
        ({"destroy_on": object()}, TypeError),
        ({"destroy_on": "main"}, ValueError),
        ({"after_fork": "reload"}, ValueError),
        ({"at_exit": None}, ValueError),
    ],
    ids=lambda case: next(iter(case)) if isinstance(case, dict) else None,
)
def test_bad_input_changes_nothing(options, error, gone):
    with Scope() as scope:
        with pytest.raises(error, match=next(iter(options))):
            Handle("value", **{"destroy": gone.append, "owner": scope, **options})
        assert scope.refs == 1
    assert gone == []


@pytest.mark.parametrize(
    ("timeout", "error"), [(-1, ValueError), (math.nan, ValueError), ("1", TypeError)]
)
def test_bad_timeout_changes_nothing(timeout, error, gone):
    with gone("a") as handle:
        for function in handle.close, lifeguard.shutdown:
            with pytest.raises(error, match="timeout"):
                function(timeout=timeout)
        for function in handle.aclose, lifeguard.ashutdown:
            with pytest.raises(error, match="timeout"):
                asyncio.run(function(timeout=timeout))
        with pytest.raises(error, match="seconds"):
            lifeguard.set_exit_timeout(timeout)
        assert not handle.closed


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_copying_points_to_share(duplicate, gone):
    with gone("a") as handle, pytest.raises(TypeError, match=r"share\(\)"):
        duplicate(handle)


def test_anything_with_a_handle_is_accepted(gone):
    owner, need = gone("owner"), gone("need")
    gone_with_them = gone(
        "child",
        owner=types.SimpleNamespace(handle=owner),
        needs=[types.SimpleNamespace(handle=need)],
    )
    need.close()
    owner.close()
    assert gone_with_them.destroyed
    assert gone == ["child", "need", "owner"]


def test_closeable_gives_a_wrapper_the_close_methods(gone):
    class Wrapper(lifeguard.Closeable):
        def __init__(self, name):
            self.handle = gone(name)

    async def use():
        async with Wrapper("b") as wrapper:
            assert not wrapper.closed
        return wrapper.closed

    with Wrapper("a"):
        assert asyncio.run(use())
    assert gone == ["b", "a"]


def test_child_of_a_closing_owner_is_destroyed_at_once(gone):
    owner = gone("owner")
    with owner.lease():
        owner.close()
        with pytest.raises(ClosedError, match="cannot make 'late': 'owner' is closed"):
            gone("late", owner=owner)
        assert gone == ["late"]
    assert gone == ["late", "owner"]


@pytest.mark.parametrize("edge", ["owner", "needs"])
def test_child_of_a_destroyed_handle_is_leaked_and_logged(edge, gone, caplog):
    with gone("first") as first:
        pass
    with pytest.raises(ClosedError):
        gone("late", **{edge: first if edge == "owner" else [first]})
    assert gone == ["first"]
    assert "leaked 'late'" in caplog.text


def test_share_keeps_the_resource(gone):
    first = gone("a")
    second = first.share(name="second")
    assert (first.refs, second.refs) == (2, 2)
    first.close()
    third = second.share()
    second.close()
    with third.lease() as value:
        assert (value, third.leases, first.leases, first.refs) == ("a", 1, 0, 1)
    assert not first.destroyed
    with pytest.raises(ClosedError, match="'second'"):
        second.share()
    third.close()
    assert gone == ["a"]
    assert first.destroyed


def test_owner_of_a_share_outlives_the_share_only(gone):
    with gone("resource") as resource, Call(resource) as call:
        owner = gone("owner")
        share = resource.share(owner=owner)
        owner.close()
        assert share.closed
        assert gone == ["owner"]
        assert not call.lease.cancelled


def test_refs_counts_children_and_dependants_of_every_reference(gone):
    with gone("a") as handle, handle.share() as share:
        users = [gone("b", owner=handle, needs=[share]), gone("c", owner=share)]
        assert handle.refs == 2 + len(users)


def test_value_and_kept_objects_go_after_the_destructor():
    value, buffer = Thing(), Thing()
    watched, seen = [weakref.ref(value), weakref.ref(buffer)], []
    handle = Handle(value, lambda _: seen.extend(ref() is not None for ref in watched))
    handle.keep("buffer", buffer)
    del value, buffer
    handle.close()
    assert seen == [True, True]
    assert [ref() for ref in watched] == [None, None]


@pytest.mark.parametrize("through", ["itself", "share", "child"])
def test_replaced_object_lives_until_the_current_leases_end(through, gone):
    with gone("a") as handle, handle.share() as share, gone("b", owner=handle) as child:
        user = {"itself": handle, "share": share, "child": child}[through]
        earlier = user.lease()
        old = Thing()
        alive = weakref.ref(old)
        handle.keep("callback", old)
        del old
        handle.keep("callback", Thing())
        with user.lease():
            assert alive() is not None
            earlier.release()
            assert alive() is None


def test_replaced_object_outlives_a_destructor_that_is_running(gone):
    def destroy(_):
        # The thread has to end: with no GIL, while it lives, only it frees the list that it made.
        with ThreadPoolExecutor(1) as other:
            other.submit(handle.keep, "callback", Thing()).result(LIMIT)
        seen.append(alive() is not None)

    with gone("a") as handle:
        old, seen = Thing(), []
        alive = weakref.ref(old)
        handle.keep("callback", old)
        del old
        Handle("b", destroy, owner=handle).close()
        assert (seen, alive()) == ([True], None)


def test_replaced_object_outlives_the_lease_of_a_collected_generator(gone):
    class Memory:
        def __del__(self):
            gone.append("freed")

    def rows():
        with handle.lease():
            try:
                yield
            finally:
                gone.append("finally")

    with gone("a") as handle:
        handle.keep("buffer", Memory())
        cycle = [rows()]
        cycle.append(cycle)
        next(cycle[0])
        handle.keep("buffer", Thing())
        del cycle
        gc.collect()
        assert gone == ["finally", "freed"]


def test_keep_refuses_handles_and_destroyed_resources(gone):
    with gone("a") as handle, Scope() as other, pytest.raises(TypeError, match="needs"):
        handle.keep("key", other)
    with pytest.raises(ClosedError):
        handle.keep("key", b"")


def test_detach_skips_the_destructor_and_keeps_objects_for_good(gone):
    with gone("owner") as owner:
        handle, buffer = gone("a", owner=owner), Thing()
        alive = weakref.ref(buffer)
        handle.keep("buffer", buffer)
        del buffer
        with handle.lease():
            assert handle.detach() == "a"
        assert (handle.closed, handle.destroyed, owner.refs) == (True, False, 1)
        with pytest.raises(ClosedError, match="detached"):
            handle.detach()
    assert gone == ["owner"]
    assert alive() is not None


def test_detach_of_the_last_share(gone):
    with gone("a") as handle:
        share = handle.share()
        with pytest.raises(BusyError):
            share.detach()
    assert share.detach() == "a"
    assert gone == []


@pytest.mark.parametrize("user", ["share", "child", "call"])
def test_detach_of_a_resource_in_use_changes_nothing(user, gone):
    make = {"share": Handle.share, "child": lambda h: Scope(owner=h), "call": Call}[user]
    with gone("a") as handle, make(handle):
        with pytest.raises(BusyError, match="cannot detach 'a'"):
            handle.detach()
        with handle.lease() as value:
            assert value == "a"
    assert gone == ["a"]


def test_detach_returns_the_value_even_if_what_it_frees_fails(gone, caplog):
    with Handle(1, lambda _: 1 / 0) as need:
        handle = gone("a", needs=[need])
    assert handle.detach() == "a"
    assert "ZeroDivisionError" in caplog.text


def test_errors_are_in_one_family():
    assert issubclass(lifeguard.ForkedError, ClosedError)
    assert issubclass(ClosedError, RuntimeError)
    assert issubclass(BusyError, TimeoutError)
    assert issubclass(lifeguard.DeadlineError, lifeguard.CallCancelledError)
    assert issubclass(lifeguard.DeadlineError, TimeoutError)
    error = pickle.loads(pickle.dumps(lifeguard.DestroyError("failed", [KeyError(1)])))
    assert isinstance(error, lifeguard.LifeguardError)
    assert error.errors[0].args == (1,)


def test_import_loads_only_the_standard_library_and_starts_no_thread():
    code = """
        import os, sys, traceback  # 3.15's imports a module that it does not list
        before = set(sys.modules)
        import lifeguard
        new = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(sorted(new - sys.stdlib_module_names), "asyncio" in new)
        print(len(os.listdir("/proc/self/task")))
    """
    assert run_clean(code) == ["['lifeguard'] False", "1"]
