import ctypes
import gc
import threading
import weakref
from ctypes import c_int, c_void_p

import cffi
import pytest

from lifeguard import ClosedError, Handle, Library, ThreadPool, adopt
from tests.children import SEGFAULT, run, run_clean
from tests.waiting import LIMIT, until


def test_functions_work_until_close_and_it_stays_mapped(path):
    def errcheck(result, function, arguments):
        raise OSError(ctypes.get_errno(), "failed")

    with Library(path) as library, Handle(2, None) as two:
        add = library.function("add", c_int, [c_int, c_int])
        assert add(two, 3) == 5
        with pytest.raises(PermissionError):
            library.function("fail_with", c_int, [c_int], errcheck)(1)
    for use in (lambda: add(1, 2), lambda: library.function("add", c_int, [])):
        with pytest.raises(ClosedError, match="fixturé"):
            use()
    assert library.mapped


def test_missing_things_are_named(path):
    with pytest.raises(OSError, match=r"libnothing\.so"):
        Library("libnothing.so")
    with pytest.raises(TypeError, match="find_library"):
        Library(None)
    with Library(path) as library:
        with pytest.raises(AttributeError, match="no function 'nothing'"):
            library.function("nothing", None, [])
        with pytest.raises(TypeError, match="restype and argtypes"):
            library.function("add")


@pytest.mark.parametrize("unload", [True, False])
def test_cffi(path, unload):
    ffi = cffi.FFI()
    ffi.cdef("int add(int, int); void *pool_new(void); void pool_free(void *); void nothing(void);")
    with Library.from_cffi(ffi, path, unload=unload) as library:
        assert library.function("add")(2, 3) == 5
        with pytest.raises(AttributeError, match="no function 'nothing'"):
            library.function("nothing")
        pool = Handle(library.function("pool_new")(), library.function("pool_free"))
    assert library.mapped
    pool.close()
    del ffi
    gc.collect()
    assert library.mapped != unload


def test_wrap_keeps_the_types_that_functions_were_given(path):
    cdll = ctypes.CDLL(path)
    cdll.add.errcheck = lambda result, *_: -result
    with Library.wrap(cdll) as library, Handle(2, None) as two:
        add = library.functions.add
        assert add(two, 3) == -5 and library.functions.add is add
        assert library.name == "lib fixturé.so"
        with pytest.raises(AttributeError, match="no function 'nothing'"):
            library.functions.nothing()
    for name in "add", "visit":
        with pytest.raises(ClosedError, match="fixturé"):
            getattr(library.functions, name)()
    assert library.mapped and cdll.add(1, 1) == -2


def test_wrap_keeps_cffi_from_unloading(path):
    ffi = cffi.FFI()
    ffi.cdef("int add(int, int); enum { ANSWER = 42 };")
    with Library(path, unload=True) as witness, Library.wrap(ffi.dlopen(str(path))) as library:
        assert library.functions.add(2, 3) == library.function("add")(2, 3) == 5
        with pytest.raises(AttributeError, match="a variable or a constant"):
            library.functions.ANSWER()
    del ffi, library
    gc.collect()
    assert witness.mapped


def test_a_wrapped_library_is_not_adopted(path):
    with adopt(lambda: [Library.wrap(ctypes.CDLL(path))]) as adopter, adopter.lease() as made:
        pass
    with made[0] as library:
        assert library.functions.add(1, 2) == 3


def test_functions_take_types_later_and_never_cut_a_pointer(path):
    with Library(path) as library:
        c = library.functions
        c.status_new.restype = c_void_p
        with Handle(c.status_new(), c.status_free) as status:
            c.report(7, status)
            assert c.status_code(status) == 7
        assert c.statuses_live() == 0


def test_wrap_refuses_a_path(path):
    with pytest.raises(TypeError, match=r"must be a ctypes\.CDLL"):
        Library.wrap(path)


def test_a_destructor_may_be_the_first_to_name_a_function(path):
    sums = []
    with Library(path) as library:
        handle = Handle(2, lambda n: sums.append(library.functions.add(n, 1)), needs=[library])
    handle.close()
    assert sums == [3]


def test_one_of_functions_as_destructor_implies_the_need(path):
    with Library(path) as library:
        handle = Handle(1, library.functions.fail_with)
    assert not library.destroyed
    handle.close()
    assert library.destroyed


def test_what_it_keeps_lasts_as_long_as_it_is_mapped(path):
    buffers = [ctypes.create_string_buffer(8) for _ in range(2)]
    replaced, kept = map(weakref.ref, buffers)
    with Library(path, unload=True):
        with Library(path, unload=True) as library:
            while buffers:
                library.keep("buffer", buffers.pop(0))
        del library
        gc.collect()
        assert replaced() is None and kept() is not None
    assert kept() is None


def test_mapped_tells_the_truth_when_another_keeps_it_loaded(path):
    with Library(path, unload=True) as first:
        with Library(path, unload=True) as second:
            pass
        assert second.mapped
    assert not (first.mapped or second.mapped)


def test_any_destructor_may_call_a_library_that_is_not_destroyed(path):
    sums = []
    with Library(path) as library:
        add = library.function("add", c_int, [c_int, c_int])
        keeper = Handle(1, None, needs=[library])
    Handle(2, lambda value: sums.append(add(value, 1))).close()
    keeper.close()
    assert sums == [3]


@pytest.mark.parametrize("through", ["function", "share"])
def test_unload_waits_for_a_thread_that_called_in(path, through):
    def use_a_share():
        with library.share() as share, share.lease() as cdll:
            cdll.visit()

    with ThreadPool(1) as pool:
        with Library(path, unload=True) as library:
            call = library.function("visit", None, []) if through == "function" else use_a_share
            pool.submit(call).result(LIMIT)
        assert library.mapped
    until(lambda: not library.mapped)


def test_unload_after_a_handle_in_a_threads_locals(path):
    def work():
        local.handle = Handle(new(), free, warn=False)

    local = threading.local()
    with Library(path, unload=True) as library, ThreadPool(1) as pool:
        new = library.function("pool_new", c_void_p, [])
        free = library.function("pool_free", None, [c_void_p])
        pool.submit(work).result(LIMIT)
    until(lambda: not library.mapped)


def test_implied_need_keeps_the_library(path):
    with Library(path, unload=True) as library:
        new = library.function("pool_new", c_void_p, [])
        pool = Handle(new(), library.function("pool_free", None, [c_void_p]))
        assert library.refs == 2
    assert library.mapped
    pool.close()
    assert not library.mapped


def test_unload_is_clean_over_200_cycles(path):
    code = """
        import psutil, sys, threading, lifeguard
        from ctypes import c_void_p
        before = psutil.Process().num_threads()
        for _ in range(200):
            with lifeguard.Library(sys.argv[1], unload=True) as library:
                free = library.function("pool_free", None, [c_void_p])
                new = library.function("pool_new", c_void_p, [])
                pool = lifeguard.Handle(new(), free, owner=library)
                visit = library.function("visit", None, [])
                visit()
                thread = threading.Thread(target=visit)
                thread.start()
                thread.join()
            assert not library.mapped
        print(psutil.Process().num_threads() <= before)
    """
    assert run_clean(code, path) == ["True"]


@pytest.mark.parametrize("hazard", ["pool_new()", "visit()"])
def test_control_unloading_under_threads_crashes(path, hazard):
    code = f"""
        import ctypes, sys, threading, time
        from lifeguard._platform.mappings import unload
        library, unloaded, called = ctypes.CDLL(sys.argv[1]), threading.Event(), threading.Event()
        threading.Thread(target=lambda: (library.{hazard}, called.set(), unloaded.wait())).start()
        called.wait()
        unload(library._handle)
        unloaded.set()
        time.sleep(10)
    """
    assert run(code, path).returncode == SEGFAULT


def test_without_proc_or_fork_it_imports_and_never_unloads(path):
    code = """
        import builtins, os, sys, concurrent.futures, ctypes
        def hiding_proc(function):
            def wrapper(path, *args, **kwargs):
                hidden = str(path).replace("/proc", "/no such folder")
                return function(hidden, *args, **kwargs)
            return wrapper
        real_open = open
        builtins.open, os.stat, os.readlink = map(hiding_proc, (open, os.stat, os.readlink))
        del os.fork, os.register_at_fork
        import lifeguard
        with lifeguard.Library(sys.argv[1], unload=True) as library:
            add = library.function("add", ctypes.c_int, [ctypes.c_int] * 2)
            with lifeguard.ThreadPool(1) as pool:
                print(pool.submit(add, 1, 2).result())
        print(library.mapped, "lib fixtur" in real_open("/proc/self/maps").read())
    """
    assert run_clean(code, path) == ["3", "True True"]
