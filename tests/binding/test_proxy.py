import asyncio
import copy
import functools
import gc
import io
import pickle
import sqlite3
import threading
import warnings
import weakref
from contextlib import closing

import pytest

import lifeguard
from lifeguard import ClosedError, DestroyError, Handle, Limit, Lock, Scope, ThreadPool, proxy
from tests.children import run_clean
from tests.waiting import LIMIT, in_thread, until


class Part:
    def __init__(self, name, log):
        self.name, self.log = name, log

    def close(self):
        self.log.append(self.name)

    def part(self, name):
        return Part(name, self.log)

    def run(self, function, *args, **kwargs):
        """Calls `function` as native code would be called."""
        return function(*args, **kwargs)


class Device(Part):
    def __init__(self, log):
        super().__init__("device", log)
        self.stopped = threading.Event()

    def stop(self):
        self.stopped.set()

    def block(self):
        return self.stopped.wait(LIMIT)

    @functools.cached_property
    def lid(self):
        return self.part("lid")


@pytest.fixture
def log():
    return []


@pytest.fixture
def device(log):
    with proxy(Device(log), cancel="stop", children=[Part], name="device") as device:
        yield device


def test_it_passes_for_its_object(device):
    assert isinstance(device, Device)
    assert device.run(dict, name=2) == {"name": 2}
    assert device.run.__doc__ == Part.run.__doc__
    assert {"run", "handle"} <= set(dir(device))
    device.hook = len
    assert device.hook is len and vars(device)["hook"] is len
    del device.hook
    assert not hasattr(device, "hook") and not hasattr(device, "__len__")
    assert repr(device) == "<proxy of Device 'device' open>"


def test_every_use_holds_a_lease_and_is_refused_after_close():
    class Spy:
        def __init__(self):
            self.delegate = self.leases

        def leases(self, *_):
            return spy.handle.leases

        __len__ = __getitem__ = __call__ = __add__ = leases
        attribute = property(leases)

        def __getattr__(self, name):
            if name != "dynamic":
                raise AttributeError(name)
            return lambda: self.leases()

        def __iter__(self):
            yield self.leases()

    spy = proxy(Spy(), close=None, name="spy")
    method, delegate, dynamic = spy.leases, spy.delegate, spy.dynamic
    uses = [method, delegate, dynamic, spy, lambda: spy.attribute]
    uses += [lambda: len(spy), lambda: spy[0], lambda: spy + 1]
    assert [use() for use in uses] == [1] * len(uses)
    spy.close()
    for use in [*uses, lambda: iter(spy), lambda: setattr(spy, "x", 1)]:
        with pytest.raises(ClosedError, match="'spy'"):
            use()
    assert spy.closed and spy in {spy}


def test_close_cancels_and_waits_for_a_call(device, log):
    call = in_thread(device.block)
    until(lambda: device.handle.leases)
    device.close()
    device.close()
    assert call.result(LIMIT) and log == ["device"]


def test_the_objects_own_name_for_close_is_safe_too():
    class Port:
        def disconnect(self):
            log.append("disconnected")

        def use(self):
            port.disconnect()
            log.append("used")

    log, port = [], proxy(Port(), close="disconnect")
    port.use()
    assert log == ["used", "disconnected"]


def test_the_cancel_method_does_not_wait_for_the_lock(log):
    with proxy(Device(log), cancel="stop", lock=Lock()) as device:
        call = in_thread(device.block)
        until(lambda: device.handle.leases)
        device.stop()
        assert call.result(LIMIT)


def test_children_are_closed_first_or_when_dropped(device, log):
    first = device.part("first")
    inner = first.part("inner")
    second = device.part("second")
    device.part("dropped")
    assert log == ["dropped"] and isinstance(inner, Part)
    device.close()
    assert log == ["dropped", "second", "inner", "first", "device"]
    assert second.closed


def test_close_waits_for_a_call_on_a_child(device, log):
    part, go = device.part("part"), threading.Event()
    call = in_thread(part.run, go.wait, LIMIT)
    until(lambda: part.handle.leases)
    device.close(wait=False)
    assert log == []
    go.set()
    assert call.result(LIMIT) and log == ["part", "device"]


def test_an_object_has_one_proxy(device, log):
    part = device.part("part")
    assert device.run(lambda each: each, part) is part
    assert part.run(lambda each: each, each=device) is device
    assert device.lid.name == device.lid.name == "lid" and log == []
    device.close()
    assert log == ["lid", "part", "device"]


def test_two_threads_that_get_one_object_at_once(device, log):
    for _ in range(50):
        raw, barrier = Part("shared", log), threading.Barrier(2)

        def get(raw=raw, barrier=barrier):
            barrier.wait(LIMIT)
            return raw

        first, second = [in_thread(device.run, get) for _ in range(2)]
        assert first.result(LIMIT) is second.result(LIMIT)
    device.close()
    assert log.count("shared") == 50


def test_a_proxy_as_an_argument_is_leased_and_unwrapped(device):
    part = device.part("part")
    with Handle(1, None) as handle:
        seen = device.run(lambda a, b: (type(a), part.handle.leases, b), part, handle)
    assert seen == (Part, 1, handle)
    part.close()
    with pytest.raises(ClosedError):
        device.run(id, part)


def test_an_iterators_steps_are_guarded_and_it_ends_before_its_source(device, log):
    def generate():
        try:
            device.close()
            yield list(log)
        finally:
            log.append("generator")

    steps = device.run(generate)
    assert next(steps) == []
    assert log == ["generator", "device"]
    with pytest.raises(ClosedError):
        next(steps)


def test_an_iterator_that_is_no_child_is_not_ours_to_close(device):
    stream = io.StringIO("a\nb\n")
    assert list(device.run(lambda: stream)) == ["a\n", "b\n"]
    assert not stream.closed
    device.run(lambda: stream).close()
    assert stream.closed


def test_async_methods_hold_a_lease_while_they_run(device, log):
    async def work():
        device.close()
        await asyncio.sleep(0)
        return list(log)

    async def count():
        yield 1
        yield 2

    async def main():
        assert [each async for each in device.run(count)] == [1, 2]
        assert await device.run(work) == []
        await device.aclose()

    asyncio.run(main())
    assert log == ["device"]


@pytest.mark.parametrize("make_lock", [Lock, lambda: Limit(1)], ids=["Lock", "Limit"])
def test_a_lock_keeps_tasks_apart_too(log, make_lock):
    async def work():
        log.append("in")
        await asyncio.sleep(0)
        log.append("out")

    async def main():
        async with proxy(Part("closed", log), lock=make_lock()) as part:
            await asyncio.gather(part.run(work), part.run(work))

    asyncio.run(main())
    assert log == ["in", "out", "in", "out", "closed"]


def test_a_limit_of_one_admits_children_iterators_and_arguments(log):
    with proxy(Part("root", log), children=[Part], lock=Limit(1)) as root:
        child = root.part("child")
        assert list(root.run(iter, [1, 2])) == [1, 2]
        assert root.run(lambda each: each.name, child) == "child"
        root.part("dropped")
    assert log == ["dropped", "child", "root"]


def test_call_can_time_out_a_query():
    endless = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
    with closing(proxy(sqlite3.connect(":memory:"))) as db, pytest.raises(lifeguard.DeadlineError):
        lifeguard.call(
            db, lambda raw: raw.execute(endless), timeout=0.01, cancel=sqlite3.Connection.interrupt
        )


def test_a_forked_child_neither_uses_nor_closes_it():
    code = """
        import os, sys, types, lifeguard
        thing = lifeguard.proxy(types.SimpleNamespace(close=lambda: print("closed"), size=1))
        if os.fork() == 0:
            try:
                thing.size
            except lifeguard.ForkedError:
                sys.exit(print("refused"))
        os.wait()
    """
    assert run_clean(code) == ["refused", "closed"]


def test_close_none_frees_by_the_last_reference(log):
    class Freed:
        def __del__(self):
            log.append("freed")

        def use(self):
            freed.handle.close()
            log.append("used")

    with Handle("owner", log.append) as owner:
        freed = proxy(Freed(), close=None, owner=owner)
        method = freed.use
        with pytest.raises(TypeError) as caught:
            method("too many")
        method()
    assert log == ["used", "freed", "owner"] and caught.value.__traceback__


def test_a_child_that_comes_too_late_is_freed_before_its_parent_is_closed(log):
    class Freed:
        def __del__(self):
            log.append("freed")

    parent = proxy(Part("parent", log), children=[Freed])
    with pytest.raises(ClosedError):
        parent.run(lambda: parent.close() or Freed())
    assert log == ["freed", "parent"]


def test_with_closes_after_the_calls_and_passes_the_exception_on(log):
    class File(Part):
        def __enter__(self):
            return self

        def __exit__(self, kind, error, traceback):
            log.append((kind, file.handle.leases))
            return True

    with proxy(File("closed", log)) as file:
        in_thread(file.run, until, lambda: file.closed)
        until(lambda: file.handle.leases)
        raise KeyError
    assert log == [(KeyError, 0), "closed"]


def test_with_on_a_database_is_still_a_transaction():
    db = proxy(sqlite3.connect(":memory:"), children=[sqlite3.Cursor])
    with db:
        db.execute("CREATE TABLE t (x)")
        db.execute("INSERT INTO t VALUES (1)")
    with pytest.raises(KeyError), db as same:
        same.execute("INSERT INTO t VALUES (2)")
        raise KeyError
    db.row_factory = sqlite3.Row
    cursor = db.cursor()
    assert cursor.execute("SELECT x FROM t") is cursor and cursor.connection is same is db
    assert [row["x"] for row in cursor] == [1]
    db.close()


def test_children_share_the_lock_and_the_place_of_destruction():
    class Threaded(Part):
        def close(self):
            self.log.append(threading.current_thread())

    lock, threads = Lock(), []
    with ThreadPool(1) as pool, Scope() as scope:
        root = proxy(
            Threaded("", threads), children=[Part], lock=lock, destroy_on=pool, owner=scope
        )
        child = root.run(Threaded, "", threads)
        with lock:
            call = in_thread(child.run, int)
            with pytest.raises(TimeoutError):
                call.result(0.02)
        call.result(LIMIT)
        worker = pool.submit(threading.current_thread).result(LIMIT)
    assert threads == [worker, worker]


@pytest.mark.lifeguard(allow=["dropped"])
def test_a_dropped_proxy_is_closed_once_its_children_are_gone(log):
    raw = Part("root", log)
    watch, child = weakref.ref(raw), proxy(raw, children=[Part], name="dropped").part("child")
    del raw
    gc.collect()
    assert log == []
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        del child
    assert log == ["child", "root"] and watch() is None


def test_an_error_in_close_reaches_the_closer():
    with pytest.raises(DestroyError, match="pop from empty list"):
        proxy([], close="pop").close()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"close": "shut"}, ValueError, "Device has no method 'shut'"),
        ({"close": "name"}, ValueError, "no method 'name'"),
        ({"cancel": "halt"}, ValueError, "no method 'halt'"),
        ({"close": Device.close}, TypeError, "the name of a method"),
        ({"children": Part}, TypeError, "a list of classes"),
        ({"children": ["Part"]}, TypeError, "a class"),
        ({"lock": threading.Lock()}, TypeError, "lock must be"),
        ({"owner": 3}, TypeError, "owner must be"),
    ],
)
def test_misuse_leaves_the_object_with_the_caller(log, options, error, message):
    with pytest.raises(error, match=message):
        proxy(Device(log), **options)
    gc.collect()
    assert log == []


def test_what_cannot_be_proxied_or_copied(device):
    for obj in device, None, Device:
        with pytest.raises(TypeError):
            proxy(obj)
    for duplicate in copy.copy, copy.deepcopy, pickle.dumps:
        with pytest.raises(TypeError, match="cannot be copied or pickled"):
            duplicate(device)
    with pytest.raises(AttributeError, match="cannot be replaced"):
        device.handle = None
