import pytest

from tests.children import run, run_clean
from tests.core.scripts import script
from tests.platforms import INTERRUPTED


def test_exit_drains_then_destroys_and_keeps_the_status():
    code = """
        import atexit
        a = make("a")
        b = make("b", needs=[a])
        call_in_thread(a)
        atexit.register(lambda: print("open:", not a.closed))
        sys.exit(3)
    """
    result = run(script(code))
    assert (result.returncode, result.stderr) == (3, "")
    assert result.stdout.splitlines() == ["open: True", "call over", "b", "a"]


def test_busy_handle_is_named_in_one_line_and_never_deallocated():
    code = """
        class Native:
            def __del__(self, write=os.write): write(1, b"deallocated")
        lifeguard.set_exit_timeout(0.01)
        need, idle = lifeguard.Handle(Native(), print, name="need"), make("idle")
        call_in_thread(make("busy", needs=[need]), cancellable=False)
    """
    result = run(script(code))
    assert (result.returncode, result.stdout) == (0, "idle\n")
    assert result.stderr == "lifeguard: still busy at exit, so not destroyed: 'busy', 'need'\n"


def test_close_of_an_abandoned_handle_does_not_wait():
    code = """
        class Model:
            def __del__(self): self.handle.close()
        lifeguard.set_exit_timeout(0)
        sys.model = model = Model()
        model.handle = make("busy")
        call_in_thread(model.handle, cancellable=False)
    """
    result = run("import atexit; atexit.register(lambda: model.handle.close())" + script(code))
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (0, "", 1)


def test_lease_in_the_very_last_collection():
    code = """
        import contextvars
        contextvars.ContextVar("makes a context").set(1)
        class Cycle:
            def __del__(self):
                try: self.handle.lease()
                except: pass
        os.late = cycle = Cycle()
        cycle.handle, cycle.itself = make("a"), cycle
    """
    assert run_clean(script(code)) == ["a"]


def test_leak_skips_the_destructor_and_those_it_depends_on():
    code = """
        need = make("need")
        leaked = make("leaked", needs=[need], at_exit="leak")
        child = make("child", owner=leaked)
        borrowed = lifeguard.Handle(1, None, owner=make("lender", warn=False), at_exit="leak")
        make("closed by hand", at_exit="leak").close()
    """
    assert run_clean(script(code)) == ["closed by hand", "child"]


def test_failing_destructor_is_logged():
    result = run(script("a = make('a'); bad = lifeguard.Handle(1, lambda _: 1 / 0, name='bad')"))
    assert (result.returncode, result.stdout) == (0, "a\n")
    assert "the destructor of 'bad' failed" in result.stderr


def test_daemon_threads_get_exactly_system_exit():
    code = """
        def daemon(action):
            try:
                action()
            except BaseException as error:
                seen.append(type(error).__name__)
        def in_destructor(_):
            for action in (other.lease, lambda: make("late")):
                thread = threading.Thread(target=daemon, args=[action], daemon=True)
                thread.start()
                thread.join()
            print(seen, lifeguard.exiting())
        seen, other, last = [], make("other"), lifeguard.Handle(1, in_destructor)
    """
    assert run_clean(script(code)) == ["late", "['SystemExit', 'SystemExit'] True", "other"]


@pytest.mark.parametrize("call", ["lifeguard.call({})", "asyncio.run(lifeguard.acall({}))"])
def test_a_daemon_thread_whose_call_had_not_begun_ends_silently_too(call):
    code = f"""
        import asyncio
        from concurrent.futures import Executor, Future

        class Busy(Executor):
            def submit(self, function):
                queued.set()
                return Future()

        def daemon():
            try:
                {call.format("a, print, executor=Busy()")}
            except BaseException as error:
                print(type(error).__name__)

        join = lifeguard.Handle(1, lambda _: thread.join())
        a, queued = lifeguard.Handle(1, None), threading.Event()
        (thread := threading.Thread(target=daemon, daemon=True)).start()
        queued.wait()
    """
    assert run_clean(script(code)) == ["SystemExit"]


def test_error_of_a_cut_off_call_is_not_printed():
    code = """
        @lifeguard.guarded
        def call(_):
            entered.set()
            stop.wait()
            raise RuntimeError("interrupted")
        entered, stop = threading.Event(), threading.Event()
        join = lifeguard.Handle(1, lambda _: thread.join())
        thread = threading.Thread(target=call, args=[make("a", cancel=lambda _: stop.set())])
        thread.daemon = True
        thread.start()
        entered.wait()
    """
    assert run_clean(script(code)) == ["a"]


def test_lease_pinned_by_the_last_traceback_does_not_stall_the_exit():
    code = """
        lifeguard.set_exit_timeout(None)
        def interrupted():
            lease = handle.lease()
            raise KeyboardInterrupt
        handle = make("a")
        interrupted()
    """
    result = run(script(code))
    assert (result.returncode, result.stdout) == (INTERRUPTED, "a\n")


def test_earlier_atexit_hook_sees_closed_handles_and_can_make_new_ones():
    code = "import atexit\natexit.register(lambda: (print(a.closed), make('new').close()))"
    assert run_clean(code + script("a = make('a')")) == ["a", "True", "new"]


CHURN = """
    import ctypes
    from tests.platforms import C_LIBRARY
    libc = ctypes.CDLL(C_LIBRARY)
    libc.strdup = libc["_strdup" if os.name == "nt" else "strdup"]
    libc.malloc.restype = ctypes.c_void_p
    libc.free.argtypes = [ctypes.c_void_p]
    libc.strdup.restype = ctypes.c_void_p

    def use(text):
        if libc.strspn(ctypes.c_void_p(text), b"x") != 100_000:
            os._exit(70)

    text = libc.strdup(b"x" * 100_000)
    if sys.argv[1] == "guarded":
        shared = lifeguard.Handle(text, libc.free)
    else:
        import atexit
        atexit.register(lambda: (libc.free(text), time.sleep(1)))

    def churn():
        while sys.argv[1] != "guarded":
            use(text)
        while True:
            with shared.lease() as value:
                lifeguard.Handle(libc.malloc(64), libc.free, owner=shared).close()
                use(value)

    for _ in range(3):
        threading.Thread(target=churn, daemon=True).start()
    time.sleep(0.01)
"""


@pytest.mark.parametrize("cycles", [5, pytest.param(200, marks=pytest.mark.slow)])
def test_exit_under_busy_daemon_threads(cycles):
    for _ in range(cycles):
        assert run_clean(script(CHURN), "guarded") == []


def test_control_freeing_at_exit_corrupts_daemon_threads():
    assert run(script(CHURN), "unguarded").returncode != 0


SLOW_START = """
    import atexit, sys, threading, time
    begun = []
    atexit.register(lambda: print(bool(begun)))  # registered first, so it runs last
    import lifeguard

    def start_slowly(thread):
        time.sleep(0.5)
        begun.append(thread)
        thread.run()  # Python 3.12 starts no thread at exit

    if sys.argv[1] == "control":
        lifeguard._platform.threads.threads.finish_starting = lambda seconds: None
    threading.Thread.start = start_slowly
    with lifeguard.deadline(60):
        pass
"""


def test_exit_waits_for_our_threads_to_start():
    """With no GIL, one that is frozen while it starts another can hang the interpreter."""
    assert run_clean(SLOW_START, "guarded") == ["True"]


def test_control_without_that_wait_the_exit_goes_on():
    assert run_clean(SLOW_START, "control") == ["False"]
