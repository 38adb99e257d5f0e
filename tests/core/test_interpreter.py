"""Corners of CPython: threads that C made, pending signals, recursion in C, subinterpreters."""

import importlib.util
import sys
import sysconfig

import pytest

import lifeguard
from tests.children import run, run_clean

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs pthreads and raise()")


@posix
def test_two_callbacks_on_one_c_thread_have_one_holder():
    """ctypes makes a new thread state for each. The second is a key's destructor, in one thread."""
    code = """
        import ctypes, threading, lifeguard
        libc, Function = ctypes.CDLL(None), ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
        handle = lifeguard.Handle("destroyed", print, lock=lifeguard.Lock())
        key, thread, leases, ids = ctypes.c_ulong(), ctypes.c_void_p(), [], set()

        @Function
        def first(_):
            ids.add(threading.get_native_id())
            leases.append(handle.lease())
            libc.pthread_setspecific(key, ctypes.c_void_p(1))

        @Function
        def second(_):
            ids.add(threading.get_native_id())
            with lifeguard.deadline(10), handle.lease():
                print("entered again")
            handle.close(timeout=10)
            print("did not wait")
            leases.pop().release()

        assert libc.pthread_key_create(ctypes.byref(key), second) == 0
        assert libc.pthread_create(ctypes.byref(thread), None, first, None) == 0
        assert libc.pthread_join(thread, None) == 0
        print(len(ids))
    """
    assert run_clean(code) == ["entered again", "did not wait", "destroyed", "1"]


@posix
@pytest.mark.parametrize(
    "dropped",
    ["handle", "handle.share()", "handle.lease()", "handle.view(0, address=8)"],
)
def test_what_is_dropped_while_ctrl_c_is_pending_is_not_lost(dropped):
    if dropped == "handle.lease()" and not lifeguard.ACCELERATED:
        pytest.skip("Ctrl-C can end the twin's release before its first line")
    code = f"""
        import ctypes, functools, operator, signal, sys, time, warnings, lifeguard
        warnings.simplefilter("ignore")
        sys.unraisablehook = lambda report: report.exc_type is KeyboardInterrupt or print(report)
        handle = lifeguard.Handle("destroyed", print)
        box = [{dropped}]
        if box[0] is not handle:
            handle.close(wait=False)
        del handle
        ctrl_c = functools.partial(ctypes.CDLL(None)["raise"], signal.SIGINT)
        try:
            list(map(operator.call, [ctrl_c, box.clear]))  # no Python code runs in between
            time.sleep(0)
        except KeyboardInterrupt:
            pass
        print("before the exit")
    """
    assert run_clean(code) == ["destroyed", "before the exit"]


def test_a_guarded_function_that_recurses_through_c_alone_raises():
    code = """
        import functools, lifeguard
        inner = functools.partial(int)
        outer = lifeguard.guarded(inner)
        inner.__setstate__((outer, (), {}, None))
        with lifeguard.Handle("destroyed", print) as handle:
            try:
                outer(handle)
            except RecursionError:
                print("RecursionError", handle.leases)
    """
    assert run_clean(code) == ["RecursionError 0", "destroyed"]


@pytest.mark.skipif(
    not any(map(importlib.util.find_spec, ["_interpreters", "_xxsubinterpreters"])),
    reason="needs subinterpreters",
)
def test_a_legacy_subinterpreter_leaves_the_main_ones_handles_alone():
    """mod_wsgi makes these. Each has its own atexit hooks, but they share an extension's state."""
    code = """
        import sys, lifeguard
        handle = lifeguard.Handle("destroyed", print)
        if sys.version_info >= (3, 13):
            import _interpreters as interpreters
            other = interpreters.create("legacy")
        else:
            import _xxsubinterpreters as interpreters
            other = interpreters.create(isolated=False)
        interpreters.run_string(other, "try: import lifeguard\\nexcept ImportError: pass")
        interpreters.destroy(other)
        with handle.lease():
            print("still open")
    """
    result = run(code)
    assert (result.returncode, result.stdout) == (0, "still open\ndestroyed\n")
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):  # where Python itself refuses the import
        assert ("another interpreter" in result.stderr) == lifeguard.ACCELERATED


def test_ctrl_c_as_a_collected_handles_close_is_put_off_makes_no_other_noise():
    code = """
        import gc, sys, lifeguard
        def interrupt(frame, event, _):
            if event == "call" and frame.f_code.co_qualname == "_AfterPass.__init__":
                raise KeyboardInterrupt  # which also ends the profiling
        sys.unraisablehook = lambda report: print(report.exc_type.__name__)
        garbage = [lifeguard.Handle("destroyed", print, warn=False)]
        garbage.append(garbage)
        del garbage
        sys.setprofile(interrupt)
        gc.collect()
        print(sys.getprofile())
    """
    assert [line for line in run_clean(code) if line != "KeyboardInterrupt"] == [
        "destroyed",
        "None",
    ]
