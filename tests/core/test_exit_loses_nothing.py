"""What lifeguard has accepted is finished at exit, or named on stderr."""

import pytest

import lifeguard
from tests.children import run, run_clean
from tests.core.scripts import script
from tests.platforms import INTERRUPTED

QUEUE = {
    "pool": "lambda work: pool.submit(work)",
    "submit": "lambda work: lifeguard.submit(a, lambda _: work(), executor=pool)",
}


@pytest.mark.parametrize("way", QUEUE)
def test_queued_work_runs_with_every_handle_open_and_may_queue_more(way):
    code = f"""
        a, pool, queue = make("a"), lifeguard.ThreadPool(1), {QUEUE[way]}
        def work():
            while not lifeguard.exiting():
                time.sleep(0.001)
            lifeguard.call(a, id), make("own").close()
        for _ in range(2):
            queue(work)
        queue(lambda: queue(lambda: print("more")))
    """
    assert run_clean(script(code)) == ["own", "own", "more", "a"]


def test_queued_work_that_time_runs_out_for_is_counted_on_stderr():
    code = """
        lifeguard.set_exit_timeout(0.3)
        pool, stop = lifeguard.ThreadPool(1, name="pool"), threading.Event()
        pool.submit(stop.wait)
        for _ in range(3):
            pool.submit(print, "ran").add_done_callback(lambda _: stop.set())
    """
    result = run(script(code))
    assert (result.returncode, result.stdout) == (0, "")
    assert result.stderr.startswith("lifeguard: out of time at exit, so not run: 3 on 'pool'\n")


def test_a_daemon_thread_that_keeps_submitting_does_not_hold_the_exit_up():
    code = """
        lifeguard.set_exit_timeout(None)
        pool, began = lifeguard.ThreadPool(1), threading.Event()
        def produce():
            last = pool.submit(time.sleep, 0.01)
            while True:
                earlier, last = last, pool.submit(time.sleep, 0.01)
                earlier.result(), began.set()
        threading.Thread(target=produce, daemon=True).start()
        began.wait()
    """
    assert run_clean(script(code), timeout=20) == []


def test_a_destructor_that_hangs_is_named_and_keeps_only_its_needs_waiting():
    code = """
        lifeguard.set_exit_timeout(0)
        saved, need = threading.Event(), make("need")
        unrelated = lifeguard.Handle(1, lambda _: (print("unrelated"), saved.set()))
        hang = lambda name: (saved.wait(), time.sleep(0.05), print(threading.current_thread().name))
        second = lifeguard.Handle(1, lambda _: saved.wait(), name="second")
        first = lifeguard.Handle(1, hang, name="first", needs=[need])
    """
    result = run(script(code))
    assert (result.returncode, result.stdout) == (0, "unrelated\nMainThread\nneed\n")
    assert all(f"'{name}' is being destroyed" in result.stderr for name in ("first", "second"))


def test_a_destructors_wait_for_a_lock_ends_at_the_exit_timeout():
    code = """
        lifeguard.set_exit_timeout(0.1)
        a, lock, held = make("a"), lifeguard.Lock(), threading.Event()
        b = lifeguard.Handle(1, lambda _: lock.__enter__(), name="b")
        hold = lambda: (lock.__enter__(), held.set(), time.sleep(60))
        threading.Thread(target=hold, daemon=True).start(), held.wait()
    """
    result = run(script(code), timeout=20)
    assert (result.returncode, result.stdout) == (0, "a\n")
    assert "the wait for a Lock outlasted the exit timeout" in result.stderr


CTRL_C = """
    def save(presses):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        print("saved")
    a = make("a")
    writer = lifeguard.Handle(int(sys.argv[1]), save, owner=a, name="writer")
"""
ENDS = {
    "close": "a.close()",
    "after asyncio": "import asyncio; asyncio.run(asyncio.sleep(0)); a.close()",
    "last lease out": "with writer.lease(): a.close()",
}


@pytest.mark.parametrize("end", ENDS)
def test_ctrl_c_is_raised_after_the_destructors(end):
    result = run(script(CTRL_C) + ENDS[end] + "\nprint('went on')", 1)
    assert (result.returncode, result.stdout) == (INTERRUPTED, "saved\na\n")


def test_control_a_second_ctrl_c_cuts_the_destructor_short():
    result = run(script(CTRL_C) + ENDS["close"], 2)
    assert (result.returncode, result.stdout) == (INTERRUPTED, "a\n")


def test_ctrl_c_in_a_destructor_at_exit_loses_no_other():
    assert run(script(CTRL_C), 1).stdout == "saved\na\n"


def test_ctrl_c_ends_the_exits_wait_and_the_idle_handles_are_still_destroyed():
    code = """
        from tests.platforms import send_signal
        lifeguard.set_exit_timeout(None)
        a, busy = make("a"), make("busy")
        call_in_thread(busy, cancellable=False)
        def press():
            while not busy.closed:
                time.sleep(0.001)
            time.sleep(0.05), send_signal(signal.SIGINT)
        threading.Thread(target=press, daemon=True).start()
    """
    result = run(script(code), timeout=20)
    assert result.stdout == "a\n"
    assert "still busy at exit, so not destroyed: 'busy'" in result.stderr


VIEW = """
    import ctypes, gc
    from tests.platforms import C_LIBRARY
    libc = lifeguard.Library.wrap(ctypes.CDLL(C_LIBRARY))
    puts = libc.function("puts", ctypes.c_int, [ctypes.c_void_p])

    def text(words, destroy=puts, **options):
        buffer = ctypes.create_string_buffer(words)
        handle = lifeguard.Handle(ctypes.addressof(buffer), destroy, name=words.decode(), **options)
        handle.keep("buffer", buffer)
        return handle

    class Finalizer:
        def __del__(self):
            self.view[:5] = b"final"
"""


@pytest.mark.skipif(not lifeguard.ACCELERATED, reason="the twin names them")
def test_a_destructor_in_c_runs_after_the_last_array_even_in_the_teardown():
    code = """
    image = text(b"first pixels", owner=(device := text(b"device")))
    last = Finalizer()
    last.view, last.cycle = image.view(5), last
    """
    assert run_clean(script(VIEW + code)) == ["final pixels", "device"]


@pytest.mark.parametrize(
    "python", ["lambda _: None", "puts); image.callback(ctypes.CFUNCTYPE(None), id"]
)
def test_a_destructor_that_needs_python_is_named_with_what_it_depends_on(python):
    code = f"""
    device = text(b"device")
    image = text(b"image", owner=device, destroy={python})
    pixels = image.view(5)
    """
    result = run(script(VIEW + code))
    assert (result.returncode, result.stdout) == (0, "")
    assert (
        result.stderr == "lifeguard: kept by a view at exit, so not destroyed: 'image', 'device'\n"
    )


@pytest.mark.parametrize(
    ("moment", "printed"), [(60, "saved\n"), (0, "")], ids=["waits", "control"]
)
def test_a_daemon_thread_has_a_moment_to_finish_with_its_view(moment, printed):
    code = f"""
    lifeguard._core.exit._FOR_VIEWS = {moment}
    image = text(b"image", lambda _: print("saved"))
    def work(views):
        while not image.closed:
            time.sleep(0.001)
        time.sleep(0.1 if {moment} else 60)
        views.clear()
    threading.Thread(target=work, args=[[image.view(5)]], daemon=True).start()
    """
    result = run(script(VIEW + code))
    assert (result.returncode, result.stdout) == (0, printed)
    assert ("kept by a view" in result.stderr) == (not printed)


def test_a_view_that_is_garbage_keeps_nothing_at_exit():
    code = """
    gc.disable()
    image = text(b"image", lambda _: print("saved"))
    cycle = [image.view(5)]
    cycle.append(cycle)
    del cycle
    """
    assert run_clean(script(VIEW + code)) == ["saved"]


def test_after_a_shutdown_a_resource_goes_with_its_last_view():
    code = """
    image = text(b"image", lambda _: print("saved"))
    pixels = image.view(5)
    lifeguard.shutdown(), print(bytes(pixels))
    del pixels
    print("dropped")
    """
    assert run_clean(script(VIEW + code)) == ["b'image'", "saved", "dropped"]


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_a_loop_on_a_daemon_thread_ends_in_silence(library):
    code = f"""
        import anyio, gc
        a, began = make("a"), threading.Event()
        async def request():
            while True:
                async with a.alease():
                    began.set()
                await anyio.sleep(0.001)
        async def serve():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(request)
        thread = threading.Thread(target=lambda: anyio.run(serve, backend={library!r}), daemon=True)
        thread.start(), began.wait()
    """
    last = "import atexit; atexit.register(lambda: (thread.join(), gc.collect()))"
    assert run_clean(last + script(code)) == ["a"]


@pytest.mark.parametrize(
    "work",
    [
        "with lifeguard.Cache(make, budget=1) as cache: cache.lease('part').release()",
        "with make('own') as own: lifeguard.submit(own, lambda _: make('part').close()).result()",
        "with lifeguard.ThreadPool(1) as pool: pool.submit(lambda: make('part').close()).result()",
    ],
    ids=["cache", "submit", "pool"],
)
def test_a_destructor_may_have_other_threads_make_handles(work):
    code = f"""
        def save(_):
            {work}
            print("saved")
        writer = lifeguard.Handle(1, save)
    """
    printed = run_clean(script(code))
    assert (printed[0], printed[-1]) == ("part", "saved")


def test_a_view_that_python_never_frees_is_named():
    code = """
    image = text(b"image")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(image.view(5)))
    """
    result = run(script(VIEW + code))
    assert (result.returncode, result.stdout) == (0, "")
    assert result.stderr == "lifeguard: kept by a view at exit, so not destroyed: 'image'\n"


@pytest.mark.parametrize("queue", ["pool.submit(work)", "lifeguard.submit(a, work)"])
def test_a_futures_callbacks_run_with_every_handle_open(queue):
    code = f"""
        a, pool = make("a"), lifeguard.ThreadPool(1)
        def work(*_):
            while not lifeguard.exiting():
                time.sleep(0.001)
        {queue}.add_done_callback(lambda _: (time.sleep(0.1), lifeguard.call(a, id),
        print("saved")))
    """
    assert run_clean(script(code)) == ["saved", "a"]


def test_callbacks_that_begin_while_the_exit_is_looking_are_waited_for():
    code = """
        from lifeguard._core import accepted
        a, pool, held = make("a"), lifeguard.ThreadPool(1), accepted._held
        is_looking, has_begun = threading.Event(), threading.Event()
        def held_until_the_task_ends():
            leases = held()
            is_looking.set(), has_begun.wait()
            return leases
        def save(_):
            has_begun.set(), time.sleep(0.1), lifeguard.call(a, id), print("saved")
        pool.submit(is_looking.wait).add_done_callback(save)
        accepted._held = held_until_the_task_ends
    """
    assert run_clean(script(code)) == ["saved", "a"]


def test_work_that_has_begun_is_named_if_the_timeout_cuts_it_off():
    code = """
        lifeguard.set_exit_timeout(0.5)
        a, pool, began = make("a"), lifeguard.ThreadPool(1, name="pool"), threading.Event()
        def work():
            began.set()
            while not a.closed:
                time.sleep(0.001)
            lifeguard.call(a, id)
        pool.submit(work), began.wait()
    """
    result = run(script(code))
    assert "lifeguard: out of time at exit, so cancelled: 1 on 'pool'\n" in result.stderr


def test_the_exit_finds_no_gap_between_a_submitted_call_and_its_callbacks():
    code = """
        from lifeguard._calls.future import FutureJob
        conclude = FutureJob._conclude
        FutureJob._conclude = lambda job: (time.sleep(0.2), conclude(job))
        def work(_):
            while not lifeguard.exiting():
                time.sleep(0.001)
        lifeguard.submit(a := make("a"), work).add_done_callback(lambda _: print("saved"))
    """
    assert run_clean(script(code)) == ["saved", "a"]
