"""A worker that dies, or grows too large."""

import os
import re
import subprocess
import sys
import time
from itertools import pairwise

import psutil
import pytest

import lifeguard
from lifeguard._isolation.stand_in import pool_of
from tests.children import run
from tests.isolation.engine import Engine, crash, hold_the_gil, wait_for
from tests.isolation.processes import is_gone, until_in_line
from tests.waiting import LIMIT, in_thread, until

HOW = "exited with status 3|exception 0xc" if sys.platform == "win32" else "killed by SIGSEGV"


def test_control_the_same_call_kills_a_process_that_makes_it_itself():
    assert run("from tests.isolation.engine import Engine; Engine().crash()").returncode != 0


def test_a_crash_names_the_method_signal_and_stack_and_closes_the_handle():
    engine = lifeguard.isolate(Engine, name="model")
    with pytest.raises(lifeguard.CrashedError, match=HOW) as caught:
        engine.crash()
    first, *stack = str(caught.value).splitlines()
    assert "'model'" in first and "in crash()" in first and "restart=True" in first
    assert sum('engine.py", line' in line for line in stack) == 2
    assert not any("_isolation" in line or "threading" in line for line in stack)
    assert engine.closed
    with pytest.raises(lifeguard.ClosedError, match=r"state is gone\. Pass restart=True"):
        engine.echo()
    until(lambda: engine.handle.destroyed)


def test_a_library_that_exits_ends_its_worker_and_not_the_owner():
    engine = lifeguard.isolate(Engine)
    with engine, pytest.raises(lifeguard.CrashedError, match=r"exited with status 3 in do\(\)"):
        engine.do(sys.exit, 3)


def test_with_restart_a_new_worker_serves_the_waiting_calls_and_none_runs_twice(begun, go):
    def crash_later():
        with begun.open("a") as file:
            file.write("run\n")
        wait_for(go)
        crash()

    with lifeguard.isolate(Engine, restart=True) as engine:
        crashing = in_thread(engine.do, crash_later)
        until(begun.exists)
        waiting = [in_thread(engine.echo, i) for i in range(3)]
        until_in_line(engine, 3)
        go.touch()
        assert isinstance(crashing.exception(LIMIT), lifeguard.CrashedError)
        assert [call.result(LIMIT) for call in waiting] == [0, 1, 2]
        assert (engine.calls, lifeguard.usage(engine).restarts) == (3, 1)
    assert begun.read_text() == "run\n"


@pytest.mark.skipif(sys.platform == "win32", reason="it stops a process with a signal")
def test_a_call_that_a_dying_worker_never_took_goes_to_the_next():
    with lifeguard.isolate(Engine, restart=True) as engine:
        worker = psutil.Process(engine.pid)
        worker.suspend()
        until(lambda: worker.status() == psutil.STATUS_STOPPED)
        link = pool_of(engine).line.keepers[0].link
        sent, call = link.sent, in_thread(engine.echo, 1)
        until(lambda: link.sent > sent)
        worker.kill()
        assert call.result(LIMIT) == 1


def test_a_crash_closes_the_handle_but_lets_other_workers_finish(begun, go):
    with lifeguard.isolate(Engine, workers=2) as engine:
        bystander = in_thread(engine.pause, begun, go)
        until(begun.exists)
        with pytest.raises(lifeguard.CrashedError):
            engine.crash()
        assert engine.closed
        go.touch()
        assert bystander.result(LIMIT) == "late"


def test_restarts_that_fail_back_off_and_fail_the_waiting_calls_until_one_works(tmp_path, caplog):
    broken, starts = tmp_path / "broken", tmp_path / "starts"

    def load():
        if broken.exists():
            with starts.open("a") as file:
                print(time.time(), file=file)
            raise OSError("no model")
        return Engine()

    with lifeguard.isolate(load, restart=True) as engine:
        broken.touch()
        with pytest.raises(lifeguard.CrashedError):
            engine.crash()
        for _ in range(3):
            with pytest.raises(lifeguard.CrashedError, match="fails to start: no model"):
                engine.echo()
        times = [float(line) for line in starts.read_text().split()]
        assert [after - before for before, after in pairwise(times)][3] >= 0.2
        broken.unlink()
        until(lambda: lifeguard.usage(engine).pids)
        assert "keeps failing to restart" in caplog.text
        until(lambda: pool_of(engine).line.has_free_worker())
        assert engine.echo(1) == 1


def take(megabytes):
    """In steps that release the GIL, without which Windows cannot give a stack."""
    return [time.sleep(0) or b"x" * (1 << 20) for _ in range(megabytes)]


def test_passing_the_memory_limit_fails_the_call_that_did_it():
    def grow_and_stick():
        _kept = take(100)
        hold_the_gil() if sys.platform != "win32" else time.sleep(LIMIT)

    def grow_and_return():
        Engine.kept = take(100)

    def grow_in_a_child():
        subprocess.run(
            [sys.executable, "-c", "import time; x = b'x' * (100 << 20); time.sleep(60)"]
        )

    with lifeguard.isolate(lambda: Engine(), restart=True, memory_limit=110 << 20) as engine:
        assert 5 << 20 < lifeguard.usage(engine).memory < 110 << 20
        with pytest.raises(
            lifeguard.CrashedError, match=r"memory_limit of 110 MiB.* in do\(\)"
        ) as caught:
            engine.do(grow_and_stick)
        assert re.search(r'test_crashes.py", line \d+ in grow_and_stick', str(caught.value))
        for grow in grow_and_return, grow_in_a_child:
            with pytest.raises(lifeguard.CrashedError, match="memory_limit"):
                engine.do(grow)
        assert engine.echo(1) == 1


def test_a_cache_loads_the_key_again_after_a_crash():
    with lifeguard.Cache(lambda _: lifeguard.isolate(Engine), budget=1) as cache:
        with cache.lease("a") as engine, pytest.raises(lifeguard.CrashedError):
            engine.crash()
        with cache.lease("a") as engine:
            pid = engine.pid
        psutil.Process(pid).kill()  # while it is idle
        until(lambda: engine.closed)
        with cache.lease("a") as engine:
            assert engine.pid != pid
            pid = engine.pid
    assert is_gone(pid)


def test_a_restart_has_the_folder_and_environment_of_the_first_start(tmp_path, monkeypatch):
    monkeypatch.setenv("LIFEGUARD_TEST", "first")
    with lifeguard.isolate(Engine, restart=True) as engine:
        first = os.getcwd(), "first"
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("LIFEGUARD_TEST", "second")
        with pytest.raises(lifeguard.CrashedError):
            engine.crash()
        assert engine.do(lambda: (os.getcwd(), os.environ["LIFEGUARD_TEST"])) == first
