"""A worker lives as long as its handle and its owner, and no longer."""

import os
import subprocess
import sys
import time

import psutil
import pytest

import lifeguard
from tests.children import run, run_clean
from tests.isolation.engine import Engine, crash, hold_the_gil
from tests.isolation.processes import descendants, is_gone
from tests.waiting import LIMIT, in_thread, until

POSIX = pytest.mark.skipif(sys.platform == "win32", reason="it needs a warden, or signals")


def test_close_calls_the_objects_close_and_then_shuts_its_handles_down(tmp_path):
    path, before = tmp_path / "log", descendants()

    def load():
        def destroy(_):
            with path.open("a") as file:
                file.write("destroyed\n")

        Engine.kept = lifeguard.Handle(1, destroy)
        return Engine(path)

    engine = in_thread(lifeguard.isolate, load).result(LIMIT)  # it outlives that thread
    assert engine.echo(1) == 1
    engine.close()
    assert path.read_text() == "closed\ndestroyed\n" and descendants() == before


@pytest.mark.parametrize(
    ("close", "error"),
    [(lambda _: 1 / 0, ZeroDivisionError), (lambda _: crash(), lifeguard.CrashedError)],
)
def test_a_close_that_fails_in_the_worker_is_reported(close, error):
    engine = lifeguard.isolate(type("Broken", (), {"close": close}))
    with pytest.raises(lifeguard.DestroyError) as caught:
        engine.close()
    assert [type(each) for each in caught.value.errors] == [error]


def test_a_close_that_hangs_is_killed_at_the_exit_timeout():
    engine = lifeguard.isolate(type("Stuck", (), {"close": lambda _: hold_the_gil()}), grace=0)
    lifeguard.set_exit_timeout(0.05)
    try:
        with pytest.raises(lifeguard.DestroyError, match=r"had not shut down after 0\.05 s"):
            engine.close()
    finally:
        lifeguard.set_exit_timeout(5)


@pytest.mark.parametrize(
    "ending",
    ["pass", "del engine", pytest.param("os.kill(os.getpid(), 15); time.sleep(60)", marks=POSIX)],
)
def test_the_exit_a_drop_and_sigterm_close_the_object(tmp_path, ending):
    code = f"""
        import os, sys, time, lifeguard
        from tests.isolation.engine import Engine
        path = sys.argv[1]
        engine = lifeguard.isolate(lambda: Engine(path))
        {ending}
    """
    assert run(code, tmp_path / "log").stderr == ""
    assert (tmp_path / "log").read_text() == "closed\n"


STUCK = "threading.Thread(target=engine.stick, args=[path], daemon=True).start(); wait_for(path)"
KILLED = "was killed, as stick() had not stopped after 0 s of grace"


@pytest.mark.parametrize(
    ("options", "ending", "news"),
    [
        ("", STUCK, KILLED),
        ("", STUCK + "; engine.handle.cancel(); until(lambda: engine.closed)", KILLED),
        ("", "psutil.Process(engine.pid).kill(); until(lambda: engine.closed)", ""),
        ("restart=True", STUCK, None),
        ("", "with suppress(lifeguard.CrashedError): engine.crash()", None),
    ],
    ids=["at exit", "after a cancel", "while idle", "control: restart", "control: a caller hears"],
)
def test_an_object_that_is_lost_unclosed_is_not_lost_in_silence(begun, options, ending, news):
    code = f"""
        import sys, threading, psutil, lifeguard
        from contextlib import suppress
        from tests.isolation.engine import Engine, wait_for
        from tests.waiting import until

        threading.excepthook = bool
        path = sys.argv[1]
        engine = lifeguard.isolate(Engine, grace=0, name="writer", {options})
        {ending}
    """
    result = run(code, begun)
    assert result.returncode == 0
    if news is None:
        assert result.stderr == ""
    else:
        [line] = result.stderr.splitlines()
        assert (
            line.startswith("'writer' lost its worker before it could be closed") and news in line
        )


FAMILY = """
    import os, subprocess, sys, threading, psutil, lifeguard
    from tests.isolation.engine import Engine, wait_for

    def start_children():
        sleep = [sys.executable, "-Sc", "import time; time.sleep(100)"]
        quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        Engine.children = [
            subprocess.Popen(sleep, start_new_session=new, **quiet)
            for new in (False, sys.platform == "linux")
        ]
        return [os.getpid(), *(child.pid for child in Engine.children)]

    if sys.argv[2] == "isolate":
        engine = lifeguard.isolate(Engine)
        print(*engine.do(start_children), flush=True)
        threading.Thread(target=engine.stick, args=[sys.argv[1]]).start()
        wait_for(sys.argv[1])
    else:
        print(*start_children()[1:], flush=True)
    psutil.Process().kill()
"""


def test_a_stuck_worker_and_its_children_die_with_an_owner_that_is_killed(begun):
    pids = [int(pid) for pid in run(FAMILY, begun, "isolate").stdout.split()]
    assert len(pids) == 3
    until(lambda: all(map(is_gone, pids)))


def test_control_plain_children_outlive_it(begun):
    pids = [int(pid) for pid in run(FAMILY, begun, "plain").stdout.split()]
    survivors = [psutil.Process(pid) for pid in pids if not is_gone(pid)]
    for child in survivors:
        child.kill()
    assert len(survivors) == 2


def test_the_children_of_a_worker_that_crashes_are_gone_when_its_caller_hears():
    def start():
        Engine.child = subprocess.Popen([sys.executable, "-Sc", "import time; time.sleep(100)"])
        return Engine.child.pid

    with lifeguard.isolate(Engine) as engine:
        child = engine.do(start)
        with pytest.raises(lifeguard.CrashedError):
            engine.crash()
        assert is_gone(child)


@POSIX
def test_killing_the_warden_kills_the_worker_and_is_a_crash_like_any_other(begun):
    with lifeguard.isolate(Engine, restart=True) as engine:
        worker, call = psutil.Process(engine.pid), in_thread(engine.stick, begun)
        until(begun.exists)
        worker.parent().kill()
        assert isinstance(call.exception(LIMIT), lifeguard.CrashedError)
        until(lambda: is_gone(worker.pid))
        assert engine.echo(1) == 1


def test_a_forked_child_is_refused_and_disturbs_nobody():
    lines = run_clean("""
        import os, sys, warnings, lifeguard
        from tests.isolation.engine import Engine
        warnings.simplefilter("ignore", DeprecationWarning)  # a fork with threads

        engine = lifeguard.isolate(Engine)
        stream = engine.count(3)
        next(stream)
        if os.fork() == 0:
            for use in engine.echo, stream.__next__, lambda: lifeguard.usage(engine):
                try:
                    use()
                except lifeguard.ForkedError:
                    print("refused")
            engine.close()
            print(lifeguard.isolate(Engine).echo("its own"))
            sys.exit()
        os.wait()
        print(list(stream), engine.echo(1))
    """)
    assert lines == ["refused"] * 3 + ["its own", "[1, 2] 1"]


@POSIX
def test_it_works_in_a_daemonic_process_that_has_no_stdin_and_reaps_nothing(tmp_path):
    code = """
        import multiprocessing, os, signal, sys, lifeguard
        from tests.isolation.engine import Engine

        def main():
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            os.close(0)
            path = sys.argv[1]
            engine = main.kept = lifeguard.isolate(lambda: Engine(path), restart=True)
            try:
                engine.crash()
            except lifeguard.CrashedError as error:
                print("SIGSEGV" in str(error), engine.echo(1))

        child = multiprocessing.get_context("fork").Process(target=main, daemon=True)
        child.start()
        child.join()
    """
    assert run_clean(code, tmp_path / "log") == ["True 1"]
    assert (tmp_path / "log").read_text() == "closed\n"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's /proc")
def test_an_idle_worker_never_wakes_and_has_nothing_that_a_stranger_could_open(shared):
    worker = psutil.Process(shared.pid)
    family = [worker, worker.parent()]
    until(lambda: all(each.status() == psutil.STATUS_SLEEPING for each in family))
    before = [each.num_ctx_switches() for each in family]
    time.sleep(0.2)
    assert [each.num_ctx_switches() for each in family] == before
    fds = [fd for fd in os.listdir(f"/proc/{worker.pid}/fd") if int(fd) > 2]
    targets = {os.readlink(f"/proc/{worker.pid}/fd/{fd}").split(":")[0] for fd in fds}
    assert targets == {"/memfd", "anon_inode", "pipe"}
