import asyncio
import collections
import copy
import ctypes
import functools
import gc
import io
import mmap
import pickle
import sqlite3
import threading
import warnings
import weakref
from contextlib import closing
from fractions import Fraction
from operator import itemgetter, methodcaller

import cffi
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


def test_children_are_closed_first(device, log):
    first = device.part("first")
    inner = first.part("inner")
    second = device.part("second")
    assert isinstance(inner, Part)
    device.close()
    assert log == ["second", "inner", "first", "device"]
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
    assert device.lid.name == "lid" and log == []
    lid = device.lid
    assert device.lid is lid
    device.close()
    assert log == ["lid", "part", "device"]


def test_two_threads_that_get_one_object_at_once(log):
    root, got = proxy(Part("root", log), children=[Part]), []
    for _ in range(50):
        raw, barrier = Part("shared", log), threading.Barrier(2)

        def get(raw=raw, barrier=barrier):
            barrier.wait(LIMIT)
            return raw

        got += [call.result(LIMIT) for call in [in_thread(root.run, get) for _ in range(2)]]
        assert got[-1] is got[-2]
    root.close()
    assert log.count("shared") == 50


def test_a_child_that_its_parent_closes_too_is_closed_once(log):
    class Book(Part):
        def close(self):
            self.page.close()
            super().close()

    raw = Book("book", log)
    raw.page = Part("page", log)
    book = proxy(raw, children=[Part])
    page = book.page
    book.close()
    assert log == ["page", "book"] and page.closed and "close" not in vars(raw.page)


Pair = collections.namedtuple("Pair", "number part")


@pytest.mark.parametrize(
    ("wrap", "pick"),
    [
        (lambda part: [1, part], itemgetter(1)),
        (lambda part: Pair(1, part), lambda pair: pair.part),
        (lambda part: {"a": [(part,)]}, lambda result: result["a"][0][0]),
        (lambda part: collections.defaultdict(list, {part: 1}), min),
        (lambda part: {part}, min),
        (lambda part: collections.deque([part]), min),
        (lambda part: {1: part}.values(), min),
    ],
)
def test_children_inside_containers_are_guarded(device, log, wrap, pick):
    raw = wrap(Part("inside", log))
    result = device.run(lambda: raw)
    part = pick(result)
    assert isinstance(result, type(raw)) and type(pick(raw)) is Part
    device.close()
    assert log == ["inside", "device"] and part.closed


def test_a_container_with_no_child_is_the_objects_own(device):
    rows = [(1, "a"), {"b": [object()]}]
    rows.append(rows)
    assert device.run(lambda: rows) is rows


def test_an_attributes_list_of_children_can_still_be_changed(device, log):
    device.parts = parts = [Part("first", log)]
    device.parts.append("added")
    assert parts[1] == "added" and not device.parts[0].closed


def test_methods_in_attributes_keep_their_meaning(log):
    raw = Part("root", log)
    raw.hook, raw.shut = raw.part, raw.close
    raw.make = functools.partial(raw.part, "made")
    root = proxy(raw, children=[Part])
    saved, make, made = root.hook, root.make, root.make()
    root.hook = len
    kept = saved("kept")
    root.hook = saved
    assert raw.hook == raw.part and root.hook == saved
    root.shut()
    root.close()
    assert log == ["kept", "made", "root"] and kept.closed and made.closed
    with pytest.raises(ClosedError):
        make()


def test_an_alias_of_close_frees_once(log):
    class Aliased(Part):
        shutdown = Part.close

    root = proxy(Aliased("root", log))
    root.shutdown()
    root.close()
    assert log == ["root"]


def test_it_compares_and_hashes_as_its_object_does():
    one, same = proxy(Fraction(1, 2), close=None), proxy(Fraction(2, 4), close=None)
    members = {one}
    assert one == same == Fraction(1, 2) and one != 1 and same in members
    one.close()
    assert one in members and one != same
    same.close()


def test_it_equals_an_object_that_is_equal_only_to_itself(log):
    raw = Part("root", log)
    root = proxy(raw)
    assert root == raw and raw == root and raw in {root} and root != Part("root", log)
    root.close()
    assert root != raw and hash(root) == hash(raw)


def test_it_prints_as_its_object_does():
    raw = collections.Counter("aab")
    with closing(proxy(raw, close=None)) as counter:
        assert f"{counter} {counter.keys()}" == f"{raw} {raw.keys()}"
    assert str(counter) == repr(counter)


class Page:
    """It refers to what it came from, and no test lists it in `children`."""

    def __init__(self, source):
        self.source = source

    def page(self):
        return Page(self)

    def run(self, function):
        return function()


class SlottedPage:
    __slots__ = ("source",)
    __init__, run = Page.__init__, Page.run


class Book(Part):
    page = Page.page

    def slotted_page(self):
        return SlottedPage(self)

    def __iter__(self):
        yield Page(self)


PAGES = {
    "attribute": lambda book: book.page(),
    "slot": lambda book: book.slotted_page(),
    "from an iterator": lambda book: next(iter(book)),
    "part of a part": lambda book: book.page().page(),
}


@pytest.mark.parametrize("get", PAGES.values(), ids=PAGES)
def test_a_result_that_refers_to_its_object_is_guarded(log, get):
    book = proxy(Book("book", log))
    page = get(book)
    assert page.run(lambda: book.close() or len(log)) == 0
    assert log == ["book"]
    with pytest.raises(ClosedError):
        page.run(list)


def test_a_result_that_cannot_reach_a_freed_object_is_not_guarded(log):
    with closing(proxy(Book("book", log))) as book:
        assert type(book.run(Page, "something else")) is Page
        assert type(book.run(KeyError, book)) is KeyError
    with closing(proxy(Book("book", log), close=None)) as book:
        assert type(book.page()) is Page


def pointed_at(raw):
    return ctypes.cast(ctypes.addressof(raw), ctypes.POINTER(type(raw))).contents


def strided(raw):
    numpy = pytest.importorskip("numpy")
    return numpy.lib.stride_tricks.as_strided(numpy.ctypeslib.as_array(raw))


BUFFERS = {
    "contents of a pointer": pointed_at,
    "numpy over a pointer": lambda raw: pytest.importorskip("numpy").asarray(pointed_at(raw)),
    "as_strided": strided,
    "memoryview": lambda raw: memoryview(raw).cast("B").cast("i"),
    "read-only": lambda raw: memoryview(raw).toreadonly(),
    "ctypes": lambda raw: raw,
    "numpy": lambda raw: pytest.importorskip("numpy").ctypeslib.as_array(raw)[::-1][::-1],
}


@pytest.mark.parametrize("make", BUFFERS.values(), ids=BUFFERS)
def test_the_destructor_waits_for_a_buffer(device, log, make):
    memory = (ctypes.c_int * 2)(7, 8)
    raw = make((ctypes.c_int * 2).from_address(ctypes.addressof(memory)))
    buffer = device.run(lambda: raw)
    assert type(buffer) is type(raw) and memoryview(buffer).readonly == memoryview(raw).readonly
    device.close()
    memory[1] = 9
    assert list(buffer) == [7, 9] and log == []
    del buffer
    assert log == ["device"]


def test_a_buffer_that_comes_after_close_has_begun_is_guarded_too(device, log):
    memory = ctypes.c_int(7)
    raw = (ctypes.c_int * 1).from_address(ctypes.addressof(memory))
    buffer = device.run(lambda: device.close() or raw)
    device.close()
    assert buffer[0] == 7 and log == []
    del buffer
    assert log == ["device"]


def test_the_destructor_waits_for_a_buffer_of_cffi(device, log):
    ffi = cffi.FFI()
    buffer = device.run(ffi.buffer, ffi.new("char[]", b"ab"))
    device.close()
    assert buffer[:2] == b"ab" and log == []
    del buffer
    assert log == ["device"]


def test_a_buffer_with_memory_of_its_own_delays_nothing(device, log):
    own = [memoryview(b"a"), (ctypes.c_int * 1)(), pytest.importorskip("numpy").ones(4)[1:]]
    assert device.run(lambda: own) is own
    device.close()
    assert log == ["device"]


def test_a_buffer_that_cannot_be_guarded_is_refused(device):
    gaps = memoryview(mmap.mmap(-1, 4))[::2]
    with pytest.raises(TypeError, match="cannot guard"):
        device.run(lambda: gaps)


def test_numpy_shares_the_memory_of_a_proxy():
    np = pytest.importorskip("numpy")
    memory = proxy(mmap.mmap(-1, 4))
    array = np.asarray(memory)
    array[0] = 7
    assert array.dtype == np.uint8 and bytes(memory) == b"\7\0\0\0"
    memory.close()
    assert array.sum() == 7 and not memory.handle.destroyed
    del array
    assert memory.handle.destroyed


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
    assert log == ["child", "root"]


def test_call_can_time_out_a_query():
    endless = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
    with closing(proxy(sqlite3.connect(":memory:"))) as db, pytest.raises(lifeguard.DeadlineError):
        lifeguard.call(
            db, lambda raw: raw.execute(endless), timeout=0.01, cancel=sqlite3.Connection.interrupt
        )


@pytest.mark.parametrize("through", ["connection", "cursor"])
def test_a_deadline_stops_a_query_and_refuses_all_but_clean_up(through):
    endless = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
    db = proxy(sqlite3.connect(":memory:"), cancel="interrupt", children=[sqlite3.Cursor])
    db.execute("CREATE TABLE t (x)")
    source = db if through == "connection" else db.cursor()
    with lifeguard.deadline(None) as request:
        with pytest.raises(lifeguard.CallCancelledError), db:
            source.execute("INSERT INTO t VALUES (1)")
            db.set_progress_handler(lambda: in_thread(request.cancel) and None, 100_000)
            source.execute(endless)
        with pytest.raises(lifeguard.CallCancelledError):
            source.execute("CREATE TABLE late (x)")
        assert not db.in_transaction
        db.rollback()
    assert db.execute("SELECT count(*) FROM t, sqlite_master").fetchall() == [(0,)]
    with lifeguard.deadline(0):
        db.close()


def test_a_deadline_stops_an_async_method(device):
    async def work(stopped):
        request.cancel()
        raise OSError(f"stopped: {stopped.is_set()}")

    async def main():
        with request, pytest.raises(lifeguard.CallCancelledError) as raised:
            await device.run(work, device.stopped)
        assert str(raised.value.__context__) == "stopped: True"

    request = lifeguard.deadline(None)
    asyncio.run(main())


def test_a_deadline_leaves_a_proxy_with_no_cancel_alone(log):
    with lifeguard.deadline(0), proxy(Part("root", log)) as root:
        assert root.run(int) == 0


def test_cancel_makes_calls_take_turns_on_the_owners_lock_or_a_new_one(device, log):
    with Handle(1, None, lock=Lock()) as owner:
        owned = proxy(Device(log), cancel="stop", owner=owner)
        for held, waiting in (device.handle, device.part("part")), (owner, owned):
            with held.lease():
                call = in_thread(waiting.run, int)
                until(lambda held=held: held._node.lock._waiting)
                assert not call.done()
            call.result(LIMIT)


def test_after_fork_reuse_reaches_children():
    code = """
        import os, lifeguard
        rows = lifeguard.proxy([1, 2], close="clear", after_fork="reuse")
        steps = iter(rows)
        if os.fork() == 0:
            print(rows[1], next(steps), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_clean(code) == ["2 1"]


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
    late = parent.run(lambda: parent.close() or Freed())  # the call has run, so it does not raise
    assert log == ["freed", "parent"] and late.closed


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
    assert log == [(KeyError, 0)]


class Block(Part):
    """Nothing shows what its `with` does."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.log.append("exit")


class Closing(Block):
    def __exit__(self, *_):
        self.close()


class ClosingConnection(Closing):
    commit = cursor = Part.part


class Compiled(Block):
    """A connection whose `with` closes it, which shows only afterwards."""

    def cursor(self):
        if self.log:
            raise RuntimeError("Connection already closed")

    def __exit__(self, *_):
        methodcaller("close")(self)


@pytest.mark.parametrize("kind", [Closing, ClosingConnection, Compiled])
def test_a_with_that_closes_frees_once(log, kind):
    with proxy(kind("closed", log)) as thing:
        pass
    assert thing.closed
    thing.close()
    assert log == ["closed"]


def test_a_wrong_guess_about_with_is_an_error_and_loses_nothing(log):
    thing = proxy(Block("closed", log))
    with thing:
        with thing:
            pass
        thing.run(log.append, "between")
    for use in lambda: thing.run(int), lambda: thing.name:
        with pytest.raises(ClosedError, match="with_closes=False"):
            use()
    thing.close()
    thing.close()
    assert log == ["exit", "between", "exit", "closed"]


def test_an_object_that_says_it_is_open_after_with_is_closed(log):
    raw = Block("closed", log)
    raw.closed = False
    with proxy(raw):
        pass
    assert log == ["exit", "closed"]


def test_a_close_from_elsewhere_does_not_skip_an_exit_in_silence(log):
    with proxy(Block("own", log)) as thing:
        thing.close()
    thing = proxy(Block("other", log))
    with pytest.raises(ClosedError, match="its own exit did not run"), thing:
        in_thread(thing.close).result(LIMIT)
    assert log == ["own", "other"]


def test_with_closes_settles_it(log):
    with proxy(Block("told", log), with_closes=True) as thing:
        pass
    thing.close()
    assert log == ["exit"]
    with closing(proxy(Part("root", log), children=[Block], with_closes={Block: False})) as root:
        child = root.run(Block, "child", log)
        with child:
            pass
        assert child.name == "child"
    assert log == ["exit", "exit", "child", "root"]


def test_async_with_waits_for_calls_and_frees_once_before_the_owner(log):
    class Client(Part):
        async def __aenter__(self):
            return self

        async def __aexit__(self, *_):
            owner.close(wait=False)
            await asyncio.sleep(0)
            self.close()

    def work():
        until(lambda: client.closed)
        log.append("call")

    async def main():
        async with client as same:
            in_thread(same.run, work)
            until(lambda: client.handle.leases)

    owner = Handle("owner", log.append)
    client = proxy(Client("client", log), owner=owner)
    asyncio.run(main())
    until(lambda: owner.destroyed)
    client.close()
    assert log == ["call", "client", "owner"]


def test_async_with_that_cannot_wait_or_may_not_have_closed_loses_no_close(log):
    class Client(Part):
        async def __aenter__(self):
            return self

        async def __aexit__(self, *_):
            self.log.append("exit")

    async def main():
        async with proxy(Client("in doubt", log)) as client:
            pass
        await client.aclose()
        client = proxy(Client("leased", log))
        with client.handle.lease():
            async with client:
                pass
        await client.aclose()

    asyncio.run(main())
    assert log == ["exit", "in doubt", "leased"]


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
def test_dropping_a_proxy_only_lets_go_of_its_object(log):
    raw = Part("root", log)
    watch, child = weakref.ref(raw), proxy(raw, children=[Part], name="dropped").part("child")
    del raw
    gc.collect()
    assert watch() is not None
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        del child
    assert log == [] and watch() is None


def test_a_scope_closes_a_proxy_that_nobody_else_has(log):
    with Scope() as scope:
        proxy(Part("root", log), owner=scope)
    assert log == ["root"]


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
        ({"with_closes": "yes"}, TypeError, "with_closes must be"),
        ({"after_fork": "keep"}, ValueError, "after_fork must be"),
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
