"""SIGTERM with no call of `close_on_signals`: the destructors run, and the process always ends."""

import re
import signal
import subprocess
import sys
import textwrap
import urllib.request

import pytest

import lifeguard
from tests.children import ROOT, run, run_clean
from tests.core.scripts import DESTROYS_IN_A_LOOP, ENDS, script
from tests.waiting import LIMIT, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the backstop")

KILL = "kill = lambda: os.kill(os.getpid(), signal.SIGTERM)\n"
LATE = "lifeguard: out of time after a signal"


def terminated(code, before=""):
    """The lines of output and the errors of a program that has to end by SIGTERM."""
    result = run(before + script(KILL + textwrap.dedent(code)), timeout=30)
    assert result.returncode == -signal.SIGTERM, result
    return result.stdout.splitlines(), result.stderr


def test_a_script_shuts_down_in_order_and_nothing_is_raised_in_it():
    code = """
        call_in_thread(a := make("a"), daemon=False)
        b = make("b", needs=[a])
        try:
            print("unflushed"), kill(), time.sleep(60)
        finally:
            print("unwound")
    """
    assert terminated(code) == (["unflushed", "call over", "b", "a"], "")


def test_control_with_the_default_action_put_back_no_destructor_runs():
    code = "a = make('a'); signal.signal(15, signal.SIG_DFL); b = make('b'); kill(); time.sleep(60)"
    assert terminated(code) == ([], "")


def test_only_a_destructor_changes_the_signal():
    code = """
        def is_caught():
            with open("/proc/self/status") as status:
                return bool(int(status.read().split("SigCgt:")[1].split()[0], 16) & 1 << 14)
        scope, borrowed = lifeguard.Scope(), lifeguard.Handle(1, None)
        print(is_caught(), signal.getsignal(15) is signal.SIG_DFL)
        a = make("a")
        print(is_caught(), len(os.listdir("/proc/self/task")))
    """
    assert run_clean(script(code)) == ["False True", "True 1", "a"]


def test_a_main_thread_that_is_nearly_always_in_a_lease_is_stopped_between_two():
    code = """
        lifeguard.set_exit_timeout(60)
        a = make("a")
        threading.Timer(0.05, kill).start()
        while True:
            with a.lease(), a.lease():
                time.sleep(0.005)
    """
    assert terminated(code) == (["a"], "")


def test_a_lease_that_the_main_thread_keeps_is_named_and_the_rest_is_destroyed():
    code = """
        lifeguard.set_exit_timeout(0.1)
        a, b = make("a"), make("b")
        with a.lease():
            kill(), time.sleep(60)
    """
    assert terminated(code) == (["b"], "lifeguard: still busy at exit, so not destroyed: 'a'\n")


def test_a_destructor_that_the_signal_interrupts_is_finished():
    code = """
        a = make("a")
        lifeguard.Handle(1, lambda _: (kill(), time.sleep(0.1), print("saved"))).close()
        time.sleep(60)
    """
    assert terminated(code) == (["saved", "a"], "")


@pytest.mark.parametrize("end", ENDS)
def test_a_loop_that_is_nearly_always_in_a_destructor_is_stopped_after_that_one(end):
    assert terminated(DESTROYS_IN_A_LOOP.format(end=ENDS[end])) == (["saved", "a"], "")


def test_a_signal_that_interrupts_the_twin_waits_for_its_transition():
    code = """
        from lifeguard._gate.twin.transition import adds
        a = make("a")
        adds(signal.raise_signal)(signal.SIGTERM), time.sleep(60)
    """
    assert terminated(code, "import os; os.environ['LIFEGUARD_PURE'] = '1'") == (["a"], "")


def test_a_signal_during_the_exit_lets_it_finish():
    code = "a, b = make('a'), lifeguard.Handle(1, lambda _: (kill(), time.sleep(0.1), print('b')))"
    assert terminated(code) == (["b", "a"], "")


def test_a_pools_queued_tasks_run_first():
    code = """
        a, pool = make("a"), lifeguard.ThreadPool(1)
        for n in range(3):
            pool.submit(lambda n=n: (time.sleep(0.02), lifeguard.call(a, id), print(n)))
        kill(), time.sleep(60)
    """
    assert terminated(code) == (["0", "1", "2", "a"], "")


@pytest.mark.parametrize("library", ["asyncio", "trio", "gevent"])
def test_a_task_finishes_its_call_first(library):
    pytest.importorskip(library)
    code = f"""
        import {library} as library
        a = make("a")
        async def task():
            async with a.alease():
                kill(), await library.sleep(0.1), print("call over")
            await library.sleep(60)
        def greenlet():
            with a.lease():
                kill(), library.sleep(0.1), print("call over")
            library.sleep(60)
        start = dict(asyncio=lambda: library.run(task()), trio=lambda: library.run(task))
        start.get({library!r}, lambda: library.spawn(greenlet).join())()
    """
    patch = "from gevent import monkey; monkey.patch_all()" * (library == "gevent")
    assert terminated(code, patch) == (["call over", "a"], "")


def test_tasks_whose_leases_always_overlap_are_drained():
    code = """
        import asyncio
        a = make("a")
        async def request():
            with contextlib.suppress(lifeguard.ClosedError), a.lease():
                await asyncio.sleep(0.01)
                tasks.append(asyncio.create_task(request()))
                await asyncio.sleep(0.01)
        async def main():
            tasks.append(asyncio.create_task(request()))
            await asyncio.sleep(0)
            kill(), await asyncio.sleep(60)
        import contextlib
        tasks = []
        asyncio.run(main())
    """
    assert terminated(code) == (["a"], "")


def test_a_call_on_the_main_thread_is_cancelled_before_the_time_is_up():
    code = """
        lifeguard.set_exit_timeout(2)
        a, stop = make("a"), []
        with a.lease(on_cancel=lambda: stop.append(None)):
            kill()
            while not stop:
                time.sleep(0.01)
        print("went on after its lease")
    """
    assert terminated(code) == (["a"], "")


def test_a_main_thread_in_a_lock_goes_on_until_it_leaves():
    code = """
        lock = lifeguard.Lock()
        a = make("a", lock=lock)
        with lock:
            kill(), time.sleep(0.1), print("left")
        time.sleep(60)
    """
    assert terminated(code) == (["left", "a"], "")


@pytest.mark.parametrize("has_company", [False, True])
def test_what_a_view_keeps_is_destroyed_last_or_named(has_company, tmp_path):
    code = f"""
        import ctypes
        path = ctypes.create_string_buffer({bytes(tmp_path)!r})
        folder = lifeguard.Handle(path, ctypes.CDLL(None).rmdir, name="folder")
        view = folder.view(1)
        if {has_company}:
            threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        kill(), time.sleep(60)
    """
    is_kept = has_company or not lifeguard.ACCELERATED
    said = "lifeguard: kept by a view at exit, so not destroyed: 'folder'\n" * is_kept
    assert terminated(code) == ([], said)
    assert tmp_path.exists() == is_kept


@pytest.mark.parametrize(
    "wait", ["time.sleep(60)", "thread.join()", "while True: time.sleep(0.01)"]
)
def test_a_first_handle_made_on_another_thread(wait):
    code = f"""
        def work():
            time.sleep(0.1)  # until the main thread waits
            a = make("a")
            time.sleep(0.05), kill(), time.sleep(60)
        (thread := threading.Thread(target=work)).start()
        {wait}
    """
    assert terminated(code) == (["a"], "")


STUCK = """
    import ctypes
    lifeguard.set_exit_timeout(0)
    libc, mutex = ctypes.{kind}(None), ctypes.create_string_buffer(64)
    def hang(*_):  # no signal ends this wait
        libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)
    if (parent := os.getpid()) and not os.fork():
        time.sleep(0.3), os.kill(parent, signal.SIGTERM), os._exit(0)
"""
HANGS = {
    "without the GIL": ("CDLL", "a = make('a'); hang()"),
    "with the GIL": ("PyDLL", "a = make('a'); hang()"),
    "in a destructor": ("PyDLL", "a = lifeguard.Handle(1, hang); time.sleep(60)"),
    "after close_on_signals": ("PyDLL", "lifeguard.close_on_signals(); hang()"),
    "with our handler put back": (
        "PyDLL",
        "a = make('a'); signal.signal(15, signal.signal(15, print)); hang()",
    ),
    "with close_on_signals' handler put back": (
        "PyDLL",
        "lifeguard.close_on_signals(); signal.signal(15, signal.signal(15, print)); hang()",
    ),
}


def test_a_main_thread_stuck_in_native_code_dies_in_time_and_says_so():
    from concurrent.futures import ThreadPoolExecutor

    def outcome(kind, hang):
        return LATE in terminated(textwrap.dedent(STUCK.format(kind=kind)) + hang)[1]

    with ThreadPoolExecutor(len(HANGS)) as pool:
        said = {way: pool.submit(outcome, *how) for way, how in HANGS.items()}
    assert {way: each.result() for way, each in said.items()} == dict.fromkeys(HANGS, True)


def test_control_a_python_handler_alone_lets_a_stuck_process_live():
    code = textwrap.dedent(STUCK.format(kind="PyDLL")) + "signal.signal(15, sys.exit); hang()"
    with pytest.raises(subprocess.TimeoutExpired):
        run(script(code), timeout=4)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("handler", ["lambda *_: print('theirs')", "signal.SIG_IGN"])
def test_the_programs_own_handler_wins(when, handler):
    steps = [f"signal.signal(15, {handler})", "a = make('a')"]
    code = "\n".join([*steps[:: 1 if when == "before" else -1], "b = make('b'); kill()"])
    lines = run_clean(script(KILL + code + "; time.sleep(0.1); print('alive')"))
    assert lines == ["theirs"] * handler.startswith("lambda") + ["alive", "b", "a"]


WORKERS = """
    import concurrent.futures, multiprocessing

    def work(n):
        global mine
        mine = lifeguard.Handle(os.getpid(), lambda pid: os.write(1, b"%d\\n" % pid))
        return os.getpid()

    inherited, context = lifeguard.Handle(1, id), multiprocessing.get_context("fork")
    import warnings; warnings.simplefilter("ignore", DeprecationWarning)
"""


@pytest.mark.parametrize("pools", [5, pytest.param(250, marks=pytest.mark.slow)])
def test_the_workers_of_a_pool_save_and_never_hang(pools):
    """Each pool has four workers, which are at any stage of their start or their wait."""
    code = f"""
    for turn in range({pools}):
        with context.Pool(4) as pool:
            workers = list(pool._pool)
            made = set(pool.map(work, range(turn % 5), chunksize=1))
        assert {{worker.exitcode for worker in workers}} <= {{0, -15}}
        for pid in made:
            os.write(1, b"made %d\\n" % pid)
    """
    lines = run_clean(script(WORKERS + code), timeout=200)
    made = {line.split()[1] for line in lines if line.startswith("made")}
    assert made and made <= set(lines)


def test_a_busy_worker_of_a_process_pool_saves_and_does_not_go_on():
    code = """
    def stay(n):
        work(n), os.kill(os.getpid(), signal.SIGTERM), time.sleep(60)

    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        pid = pool.submit(os.getpid).result()
        print(type(pool.submit(stay, 1).exception()).__name__, pid)
    """
    saved, outcome = run_clean(script(WORKERS + code))
    assert outcome == f"BrokenProcessPool {saved}"


APP = """
import os, lifeguard
def open_model():
    global model
    model = lifeguard.Handle(1, lambda _: os.write(2, b"destroyed\\n"))

async def asgi(scope, receive, send):
    "model" in globals() or open_model()
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b""})

def wsgi(environment, start):
    open_model(), start("200 OK", [])
    return []

if __name__ == "__main__":
    import uvicorn
    open_model(), uvicorn.run(asgi, host="127.0.0.1", port=0, lifespan="off")
"""
GUNICORN = "-m gunicorn --bind 127.0.0.1:0 --no-control-socket"
SERVERS = {
    "uvicorn": ("-m uvicorn app:asgi --host 127.0.0.1 --port 0 --lifespan off", -signal.SIGTERM),
    "uvicorn.run": ("app.py", -signal.SIGTERM),
    "gunicorn": (f"{GUNICORN} app:wsgi", 0),
    "gunicorn with uvicorn": (f"{GUNICORN} -k uvicorn_worker.UvicornWorker app:asgi", 0),
}


@pytest.mark.parametrize("server", SERVERS)
def test_a_server_that_handles_the_signal_and_then_passes_it_on(server, tmp_path, monkeypatch):
    pytest.importorskip("uvicorn_worker")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "app.py").write_text(APP)
    (arguments, status), log = SERVERS[server], tmp_path / "log"
    command = [sys.executable, *arguments.split()]
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=tmp_path, stdout=file, stderr=file)
    try:
        until(lambda: "http://127.0.0.1" in log.read_text())
        address = re.search(r"http://127\.0\.0\.1:\d+", log.read_text())[0]
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            address, None, LIMIT
        ).close()
        process.terminate()
        assert process.wait(LIMIT) == status
    finally:
        process.kill()
        process.wait()
    assert log.read_text().count("destroyed\n") == 1, log.read_text()
