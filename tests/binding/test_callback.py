import ctypes
import gc
import sysconfig
import threading
import weakref
from ctypes import CFUNCTYPE, c_char_p, c_double, c_int, c_void_p

import cffi
import pytest

from lifeguard import BusyError, ClosedError, DestroyError, Handle, Lock, Scope, guarded
from lifeguard._core.callback import _RETIRED
from lifeguard._gate.terms import MOST_OVERLAPS
from tests.binding.emitter import LISTENER, Binding
from tests.children import run, run_clean
from tests.waiting import LIMIT, in_thread, until


@pytest.fixture
def binding(emitter_path, flavour):
    binding = Binding(emitter_path, flavour)
    with binding.library:
        yield binding


@pytest.fixture
def handle():
    with Handle(1, None, name="handle") as handle:
        yield handle


def test_c_can_call_it_until_the_destructor_has_returned(binding):
    events = []
    with binding.emitter(lambda event: events.append(event) or 2 * event) as emitter:
        gc.collect()
        assert binding.c.emitter_emit(emitter, 21) == 42
    assert events == [21, -1]


def test_it_runs_for_a_call_that_a_close_is_draining(binding):
    emitter = binding.emitter(abs)
    with emitter.lease() as pointer:
        closing = in_thread(emitter.close)
        until(lambda: emitter.closed)
        assert binding.c.emitter_emit(pointer, -5) == 5
    closing.result(LIMIT)


def test_close_waits_for_it(handle):
    def function(_):
        inside.set()
        assert go.wait(LIMIT)
        return int(not handle.destroyed)

    inside, go = threading.Event(), threading.Event()
    call = in_thread(handle.callback(LISTENER, function), 0)
    assert inside.wait(LIMIT)
    with pytest.raises(TimeoutError):
        handle.close(timeout=0.01)
    go.set()
    assert call.result(LIMIT) == 1
    until(lambda: handle.destroyed)


def test_a_close_from_inside_does_not_wait(binding):
    def function(event):
        if event > 0:
            emitter.close()
        return int(emitter.destroyed)

    emitter = binding.emitter(function)
    assert binding.c.emitter_emit(emitter, 1) == 0
    assert emitter.destroyed


def test_a_thread_of_the_library_does_not_wait_for_the_lock(binding):
    called = threading.Event()
    with binding.emitter(lambda _: called.set() or 0, lock=Lock()) as emitter, emitter.lease():
        binding.c.emitter_start(emitter)
        assert called.wait(LIMIT)


def test_a_bound_method_does_not_keep_its_wrapper(binding, caplog):
    class Wrapper:
        def __init__(self):
            self.handle = binding.emitter(self.on_event, warn=False)

        def on_event(self, event):
            return event + 1

    wrapper = Wrapper()
    assert binding.c.emitter_emit(wrapper, 1) == 2
    watch = weakref.ref(wrapper)
    del wrapper
    assert watch() is None
    assert binding.library.refs == 1
    [record] = caplog.records  # the destructor emits one more event
    assert "has been collected" in str(record.exc_info[1])


def test_a_method_of_an_object_that_nothing_else_has_keeps_that_object(binding):
    class Sink:
        def write(self, event):
            events.append(event)
            return 0

    events = []
    with binding.emitter(Sink().write) as emitter:
        gc.collect()
        binding.c.emitter_emit(emitter, 5)
    assert events == [5, -1]


def test_a_method_whose_object_is_gone_says_so(binding, handle, caplog):
    class Sink:
        def write(self, event):
            return 0

    sink = Sink()
    binding.c.set_logger(handle.callback(binding.listener, sink.write, error=-1))
    del sink
    with pytest.raises(ClosedError, match="'handle' is a method of an object that has been coll"):
        binding.c.log_event(1)
    assert [binding.raw.log_event(1) for _ in range(3)] == [-1] * 3
    [record] = caplog.records
    assert "has been collected" in record.message


def test_a_method_with_many_arguments(handle):
    class Adder:
        def add(self, *numbers):
            return sum(numbers)

    adder = Adder()
    pointer = handle.callback(CFUNCTYPE(*[c_int] * 13), adder.add)
    assert pointer(*range(12)) == 66
    del adder
    assert pointer(*range(12)) == 0


def test_once_destroyed_it_is_refused_and_lets_go_of_the_function(binding, handle):
    def function(event):
        return event

    binding.c.set_logger(handle.callback(binding.listener, function))
    watch = weakref.ref(function)
    del function
    assert binding.c.log_event(7) == 7
    handle.close()
    gc.collect()
    assert (binding.raw.log_event(7), watch()) == (0, None)
    with pytest.raises(ClosedError, match="C called back, but 'handle' is closed"):
        binding.c.log_event(7)


def test_it_follows_the_resource_and_not_one_share(handle):
    with handle.share() as share:
        pointer = share.callback(LISTENER, abs)
    assert pointer(-3) == 3
    handle.detach()
    assert pointer(-3) == 3


def test_it_lasts_as_long_as_what_the_resource_is_transferred_to(handle):
    given = Handle(2, None)
    pointer = given.callback(LISTENER, abs)
    given.transfer(to=handle)
    del given
    assert pointer(-3) == 3
    handle.close()
    assert pointer(-3) == 0


WORKERS = """
    import sys, threading, time
    from tests.waiting import until
    from tests.binding.emitter import Binding

    class Wrapper:
        def __init__(self):
            self.handle = binding.emitter(self.on_event, warn=False)

        def on_event(self, event):
            called.release()
            time.sleep(0.001)  # so that the threads' calls overlap
            if started.is_set() and event > 0 and sys.argv[3] == "inside":
                self.handle.close()
            return 0

    binding = Binding(*sys.argv[1:3])
    for _ in range(20):
        called, started, wrapper = threading.Semaphore(0), threading.Event(), Wrapper()
        for _ in range(1 if sys.argv[3] == "dropped" else 4):
            binding.c.emitter_start(wrapper)
        for _ in range(8):
            called.acquire()
        started.set()
        if sys.argv[3] == "outside":
            wrapper.handle.close()
        elif sys.argv[3] == "dropped":
            del wrapper
        until(lambda: binding.library.refs == 1)
"""


@pytest.mark.parametrize("closer", ["outside", "inside", "dropped"])
def test_a_destructor_can_join_the_threads_that_call_back(emitter_path, flavour, closer):
    """Overlapping calls do not starve it, and it never runs on one of those threads."""
    result = run(WORKERS, emitter_path, flavour, closer)
    assert (result.returncode, result.stdout) == (0, "")
    if closer != "dropped":  # which leaves the method with no object, and says so
        assert all("overlapping callbacks" in line for line in result.stderr.splitlines())


def test_a_ctrl_c_that_is_pending_as_c_calls_gives_zero(emitter_path):
    code = """
        import ctypes, operator, signal, sys, lifeguard
        from tests.binding.emitter import LISTENER, Binding
        binding = Binding(sys.argv[1], "ctypes")
        binding.c.set_logger(binding.library.callback(LISTENER, lambda event: event))
        from tests.platforms import C_LIBRARY
        steps = (ctypes.CDLL(C_LIBRARY)["raise"], binding.raw.log_event), (int(signal.SIGINT), 7)
        print(list(map(operator.call, *steps)))  # no bytecode comes between the two
    """
    result = run(code, emitter_path)
    assert result.stdout == "[0, 0]\n"
    assert "C got its error value" in result.stderr and "KeyboardInterrupt" in result.stderr


def churn(count):
    for _ in range(count):
        with Handle(1, None) as handle:
            yield weakref.ref(handle.callback(LISTENER, abs))


def test_retired_pointers_are_freed_in_the_end_unless_c_still_calls_them():
    forgotten, called = churn(2)
    called()(1)
    list(churn(_RETIRED))
    gc.collect()
    assert forgotten() is None
    assert called()(1) == 0


def failing(error):
    def function(event):
        if event > 0:
            raise error
        return 0

    return function


@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt(), SystemExit(3)])
@pytest.mark.parametrize("lock", [None, Lock()], ids=["plain", "after a wait"])
def test_an_exception_is_raised_by_the_guarded_call(binding, caplog, error, lock):
    def emit():
        with pytest.raises(type(error)) as raised:
            binding.c.emitter_emit(emitter, 1)
        return raised

    with binding.emitter(failing(error), lock=lock) as emitter:
        with emitter.lease():
            call = in_thread(emit)
            until(lambda: call.done() or (lock and lock._waiting))
        raised = call.result(LIMIT)
        assert raised.value is error and raised.traceback[-1].name == "function"
        assert binding.c.emitter_emit(emitter, 0) == emitter.leases == 0
    assert emitter.destroyed and not caplog.records


def test_with_no_guarded_call_it_is_logged_and_c_gets_the_error_value(binding, handle, caplog):
    error = ValueError("mine")
    binding.c.set_logger(handle.callback(binding.listener, failing(error), error=-7))
    assert binding.raw.log_event(1) == -7
    assert binding.c.log_event(0) == 0
    [record] = caplog.records
    assert (record.name, record.exc_info[1]) == ("lifeguard", error)
    assert "'handle'" in record.message


def test_a_guarded_call_on_another_thread_is_not_given_the_error(handle, caplog):
    pointer = handle.callback(LISTENER, failing(ValueError()), error=-1)
    assert guarded(lambda _: in_thread(pointer, 1).result(LIMIT))(handle) == -1
    assert len(caplog.records) == 1


def test_each_greenlet_gets_the_error_of_its_own_callback():
    pytest.importorskip("gevent")
    code = """
        import ctypes, gevent, lifeguard
        def fail(number):
            gevent.sleep(0)
            raise ValueError(number)
        def work(number):
            try:
                lifeguard.guarded(lambda: (gevent.sleep(0), pointer(number), gevent.sleep(0)))()
            except ValueError as error:
                print(number, error)
        gevent.get_hub()
        with lifeguard.Scope() as scope:
            pointer = scope.callback(ctypes.CFUNCTYPE(None, ctypes.c_int), fail)
            gevent.joinall([gevent.spawn(work, number) for number in range(3)])
    """
    assert run_clean(code) == ["0 0", "1 1", "2 2"]


def test_the_innermost_guarded_call_raises_it(handle):
    def outer(event):
        with pytest.raises(KeyError):
            guarded(inner)(event)
        return 5

    inner = handle.callback(LISTENER, failing(KeyError()))
    assert guarded(handle.callback(LISTENER, outer))(1) == 5


def test_the_first_error_is_raised_and_only_different_ones_are_logged(handle, caplog):
    def errcheck():
        assert [pointer(0), pointer(1), pointer(2), pointer(3)] == [9] * 4
        raise RuntimeError("status 9")

    def function(index):
        raise errors[index]

    errors = [OSError("full"), OSError("full"), KeyError(), OSError("full")]
    pointer = handle.callback(LISTENER, function, error=9)
    with pytest.raises(OSError, match="status 9") as raised:
        guarded(errcheck)()
    assert raised.value is errors[0]
    assert [record.exc_info[1] for record in caplog.records] == [errors[2]]


@pytest.mark.parametrize("where", ["callback", "function"])
def test_ctrl_c_comes_before_an_earlier_error(handle, caplog, where):
    interrupt = failing(KeyboardInterrupt())
    steps = [handle.callback(LISTENER, failing(error := OSError()))]
    steps.append(handle.callback(LISTENER, interrupt) if where == "callback" else interrupt)
    with pytest.raises(KeyboardInterrupt):
        guarded(lambda: [step(1) for step in steps])()
    assert [record.exc_info[1] for record in caplog.records] == [error]


def test_an_error_during_the_destructor_reaches_the_closer(binding):
    with pytest.raises(DestroyError, match="ZeroDivisionError"):
        binding.emitter(lambda event: 1 // 0).close()


@pytest.mark.parametrize("result", [None, "text", 1.5])
def test_a_result_that_c_cannot_take_is_an_error(binding, handle, result):
    binding.c.set_logger(handle.callback(binding.listener, lambda _: result, error=3))
    assert binding.raw.log_event(77) == 3
    with pytest.raises(TypeError):
        binding.c.log_event(77)


@pytest.mark.parametrize(
    ("ctype", "error"),
    [
        (LISTENER, "text"),
        (CFUNCTYPE(None), 1),
        (cffi.FFI().typeof("int (*)(int)"), 2**40),
        (cffi.FFI().typeof("void (*)(int)"), 0),
    ],
)
def test_an_error_value_that_c_cannot_take_is_refused(handle, ctype, error):
    with pytest.raises(TypeError, match="error="):
        handle.callback(ctype, abs, error=error)


def test_cffi_passes_each_kind_of_argument(handle):
    ffi, seen = cffi.FFI(), []
    ffi.cdef("enum sign { MINUS = -1 };")
    ctype = ffi.typeof("signed char (*)(float, uint64_t, char, short, _Bool, enum sign, int *)")
    arguments = 1.5, 2**64 - 1, b"\xff", -2, True, -1, ffi.new("int *")
    assert handle.callback(ctype, lambda *given: seen.append(given) or -3)(*arguments) == -3
    assert seen == [arguments]


@pytest.mark.parametrize("c_lets_go", ["in the destructor", "in a later call", "on its own thread"])
def test_a_destroy_notification_ends_what_the_handle_keeps_needs_and_calls_back(flavour, c_lets_go):
    def destroy(value):
        gone.append(value)
        if c_lets_go == "in the destructor":
            notify(1)

    gone, ctype = [], LISTENER if flavour == "ctypes" else cffi.FFI().typeof("int (*)(int)")
    with Scope() as scope:
        first, former, latest = [Handle(name, gone.append, owner=scope) for name in "abc"]
        handle = Handle("ours", destroy, needs=[first], owner=scope)
        earlier = handle.callback(ctype, abs)
        notify = handle.callback(ctype, destroy_notify=True)
        handle.need("source", former)
        handle.need("source", latest)
        handle.keep("buffer", buffer := threading.Event())
        buffer = weakref.ref(buffer)
    if c_lets_go != "in the destructor":
        assert gone == ["ours", "b"] and buffer() is not None and earlier(-4) == 4
        if c_lets_go == "in a later call":
            guarded(notify)(1)
        else:
            notify(1)
            until(lambda: len(gone) == 4 and buffer() is None)
    assert sorted(gone) == ["a", "b", "c", "ours"] and buffer() is None
    with pytest.raises(ClosedError):
        guarded(earlier)(-4)


def test_a_destroy_notification_keeps_a_need_that_is_closed_already():
    gone = []
    with Handle("need", gone.append) as need:
        handle = Handle("ours", gone.append, needs=[need])
    with handle:
        notify = handle.callback(LISTENER, destroy_notify=True)
    need.close()
    assert gone == ["ours"]
    guarded(notify)(1)
    assert gone == ["ours", "need"]


def test_a_handle_has_one_destroy_notification_which_takes_no_function(handle):
    with pytest.raises(TypeError, match="takes the place of a function"):
        handle.callback(LISTENER, abs, destroy_notify=True)
    notify = handle.callback(LISTENER, destroy_notify=True)
    with pytest.raises(ValueError, match="already"):
        handle.callback(LISTENER, destroy_notify=True)
    guarded(notify)(1)


def test_each_type_has_its_zero(handle, caplog):
    ffi = cffi.FFI()
    cases = [
        (CFUNCTYPE(None), 1, None, None),
        (CFUNCTYPE(c_double), 2, 2.0, 0.0),
        (CFUNCTYPE(c_void_p), 8, 8, None),
        (CFUNCTYPE(c_void_p), None, None, None),
        (CFUNCTYPE(c_char_p), None, None, None),
        (CFUNCTYPE(ctypes.c_char), b"a", b"a", b"\0"),
        (CFUNCTYPE(ctypes.c_bool), [1], True, False),
        (ffi.typeof("void (*)(void)"), 1, None, None),
        (ffi.typeof("double (*)(void)"), 2, 2.0, 0.0),
        (ffi.typeof("char *(*)(void)"), ffi.cast("char *", 8), ffi.cast("char *", 8), ffi.NULL),
    ]
    pointers = [handle.callback(case[0], lambda case=case: case[1]) for case in cases]
    assert [pointer() for pointer in pointers] == [case[2] for case in cases]
    handle.close()
    assert not caplog.records
    assert [pointer() for pointer in pointers] == [case[3] for case in cases]


def test_cffi_returns_a_struct_or_refuses_to(handle):
    ffi = cffi.FFI()
    ffi.cdef("struct point { int x, y; };")
    ctype = ffi.typeof("struct point (*)(void)")
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        with pytest.raises(TypeError, match="use a ctypes prototype"):
            handle.callback(ctype, tuple)
        return
    point = handle.callback(ctype, lambda: (1, 2))
    assert point().y == 2
    handle.close()
    assert point().y == 0


class Slotted:
    __slots__ = ()

    def method(self, event):
        return event


SLOTTED = Slotted()


async def asynchronous(event):
    return event


@pytest.mark.parametrize(
    ("ctype", "function", "message"),
    [
        (c_int, abs, "ctype must be a ctypes prototype"),
        ("int (*)(int)", abs, "ffi.typeof"),
        (cffi.FFI().typeof("int *"), abs, "ctype must be"),
        (LISTENER, None, "function must be callable"),
        (LISTENER, asynchronous, "would never run"),
        (LISTENER, SLOTTED.method, "__weakref__"),
    ],
)
def test_misuse(handle, ctype, function, message):
    with pytest.raises(TypeError, match=message):
        handle.callback(ctype, function)


def test_a_destroyed_handle_makes_none(handle):
    handle.close()
    with pytest.raises(ClosedError, match="'handle'"):
        handle.callback(LISTENER, abs)


POISON = {"PYTHONMALLOC": "debug"}  # so that freed Python objects are overwritten too

# The thread stops before Python has ended: CPython crashes on any callback that comes after that.
GLOBAL_LOGGER = """
    import atexit, gc, os, sys, threading
    atexit.register(lambda: (gc.collect(), binding.raw.stop_logging()))  # after lifeguard's hook
    import lifeguard
    from tests.binding.emitter import LISTENER, Binding

    path, flavour, way, ending = sys.argv[1:]
    binding, called = Binding(path, flavour), threading.Event()
    holder = lifeguard.Handle(1, None) if way.startswith("handle") else binding.library
    if way == "share.keep":
        holder = holder.share()
    function = lambda _: called.set() or 0
    pointer = LISTENER(function) if "keep" in way else holder.callback(binding.listener, function)
    binding.c.set_logger(pointer)
    if "keep" in way:
        holder.keep("logger", pointer)
    if way == "handle.keep.transfer":
        holder.transfer(to=binding.library)
    del pointer
    binding.c.start_logging()
    called.wait()
    if ending == "close":
        holder.close(), binding.library.close()

    class LastWords:
        def __del__(self, log=binding.raw.log_event, write=os.write):
            write(1, b"%d" % log(1))

    sys.last_words = LastWords()  # sys is cleared after every other module
"""


@pytest.mark.parametrize("ending", ["close", "exit"])
@pytest.mark.parametrize(
    ("flavour", "way"),
    [
        ("ctypes", "library.keep"),
        ("ctypes", "share.keep"),
        ("ctypes", "handle.keep.transfer"),
        ("ctypes", "library.callback"),
        ("cffi", "library.callback"),
        ("ctypes", "handle.callback"),
    ],
)
def test_a_thread_that_logs_through_close_and_exit(emitter_path, flavour, way, ending):
    result = run(GLOBAL_LOGGER, emitter_path, flavour, way, ending, env=POISON)
    assert (result.returncode, result.stdout) == (0, "0")
    complaints = result.stderr.splitlines()
    assert len(complaints) <= (way.endswith(".callback") and ending == "close")
    assert all("a callback did not run" in line for line in complaints)


def test_control_a_freed_pointer_crashes_that_thread(emitter_path):
    assert (
        run(GLOBAL_LOGGER, emitter_path, "ctypes", "handle.keep", "close", env=POISON).returncode
        < 0
    )


class Callers:
    """Threads that each stay inside a callback until they are told to return."""

    def __init__(self, handle):
        self.pointer, self.inside = handle.callback(CFUNCTYPE(c_int), self.stay, error=-1), []

    def stay(self):
        self.inside.append(leave := threading.Event())
        return leave.wait(LIMIT)

    def start(self):
        """Returns a function that ends the call and gives its result, or None if it was refused."""
        before, done = len(self.inside), in_thread(self.pointer)
        until(lambda: len(self.inside) > before or done.done())
        if len(self.inside) == before:
            assert done.result() == -1
            return None
        return lambda: self.inside[before].set() or done.result(LIMIT)


@pytest.mark.parametrize("begins", ["before the destructor", "during the destructor"])
def test_an_overlapping_callback_keeps_the_owner_and_the_kept_objects(begins):
    def destroy(value):
        if begins == "during the destructor":
            late.append(callers.start())
        gone.append(value)

    gone, late = [], []
    owner = Handle("owner", gone.append)
    callers = Callers(handle := Handle("resource", destroy, owner=owner))
    handle.keep("buffer", buffer := threading.Event())
    buffer, end_first = weakref.ref(buffer), callers.start()
    closer = in_thread(owner.close)
    until(lambda: handle.closed)
    if begins == "before the destructor":
        late.append(callers.start())
    assert end_first() == 1
    until(lambda: late)
    with pytest.raises(BusyError, match="is leased"):
        owner.close(timeout=0.05)
    assert gone == ([] if begins == "before the destructor" else ["resource"])
    assert buffer() is not None and not (handle.destroyed or closer.done())
    assert late[0]() == 1
    closer.result(LIMIT)
    assert gone == ["resource", "owner"]


def test_callbacks_that_never_pause_are_refused_in_the_end_and_that_is_logged(caplog):
    callers = Callers(handle := Handle(1, None, name="emitter"))
    end_previous = callers.start()
    handle.close(wait=False)
    while (end_next := callers.start()) is not None:
        assert len(callers.inside) <= 1 + MOST_OVERLAPS and not caplog.records
        end_previous()
        end_previous = end_next
    assert len(callers.inside) == 1 + MOST_OVERLAPS and callers.start() is None
    assert not handle.destroyed
    end_previous()
    until(lambda: handle.destroyed)
    [record] = caplog.records
    assert "'emitter' is closed, and overlapping callbacks" in record.message


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free threading")
def test_cffi_keeps_no_thread_state_for_a_thread_of_the_library(emitter_path):
    """Another thread would delete that state, which can corrupt the heap."""
    code = """
        import sys, threading, cffi
        from tests.binding.emitter import Binding
        binding, local, seen = Binding(sys.argv[1], "cffi"), threading.local(), set()
        def function(_):
            seen.add(hasattr(local, "mark"))
            local.mark = True
            return 0
        make = cffi.FFI().callback if sys.argv[2] == "plain" else binding.library.callback
        binding.c.set_logger(pointer := make(binding.listener, function))
        binding.c.start_logging()
        binding.c.stop_logging()
        print(True in seen)
    """
    assert run_clean(code, emitter_path, "guarded") == ["False"]
    assert run(code, emitter_path, "plain").stdout == "True\n"
