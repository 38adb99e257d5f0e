import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lifeguard.audit import no_leaks
from lifeguard.audit._watch import native_threads
from tests.audit.watch.blocks import leaks_of, told
from tests.children import run_clean
from tests.waiting import until


def test_a_child_that_runs_on_is_a_leak_and_one_that_was_waited_for_is_not(later, impatient):
    command = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    with leaks_of("children") as leaks:
        subprocess.run(command, input=b"", check=True)
        running = subprocess.Popen(command, stdin=subprocess.PIPE)
        later(running.communicate)
    assert [line for _, line in told(leaks)] == [
        "running = subprocess.Popen(command, stdin=subprocess.PIPE)"
    ]
    assert leaks[0].detail == "still running"


@pytest.mark.parametrize("has_proc", [True, False], ids=["proc", "psutil"])
def test_running_and_unreaped(later, impatient, monkeypatch, has_proc):
    monkeypatch.setattr(native_threads, "can_list", lambda: has_proc)
    with leaks_of("children") as leaks:
        subprocess.run(["true"], check=True)
        running = subprocess.Popen(["cat", "-"], stdin=subprocess.PIPE)
        later(running.communicate)
        ended = subprocess.Popen(["true", "a b"])
        later(ended.wait)
        os.waitid(os.P_PID, ended.pid, os.WEXITED | os.WNOWAIT)
    assert told(leaks) == [
        ("cat -", 'running = subprocess.Popen(["cat", "-"], stdin=subprocess.PIPE)'),
        ("true 'a b'", 'ended = subprocess.Popen(["true", "a b"])'),
    ]
    assert [leak.detail for leak in leaks] == ["still running", "ended but not reaped"]


def test_an_unreaped_child_that_popen_did_not_start(later, impatient):
    with leaks_of("children") as leaks:
        pid = os.posix_spawnp("true", ["true"], os.environ)
        later(os.waitpid, pid, 0)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert told(leaks) == [("true", 'pid = os.posix_spawnp("true", ["true"], os.environ)')]
    assert leaks[0].detail == "ended but not reaped"


def test_looking_reaps_nothing(impatient):
    with no_leaks(watch=["children"], allow=["sh *"]):
        child = subprocess.Popen(["sh", "-c", "exit 3"])
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert child.wait() == 3


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_multiprocessings_helpers_are_kept_and_its_processes_are_not(method):
    code = """
    import multiprocessing, signal, sys
    from concurrent.futures import ProcessPoolExecutor
    from lifeguard.audit import LeakError, no_leaks, _verdict

    context = multiprocessing.get_context(sys.argv[1])
    shared = ProcessPoolExecutor(1, context)
    with no_leaks(watch=["all"]):
        with ProcessPoolExecutor(1, context) as pool:
            assert pool.submit(abs, -1).result() == 1
        context.Lock(), context.Value("i")
        assert shared.submit(abs, -1).result() == 1
    shared.shutdown()
    _verdict.GRACE = 0.01
    try:
        with no_leaks(watch=["children"]):
            context.Process(target=signal.pause, name="worker", daemon=True).start()
    except LeakError as error:
        print(*[(leak.name, leak.where.function) for leak in error.leaks])
    """
    lines = run_clean(code, method, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert lines == ["('multiprocessing:worker', '<module>')"]


def test_an_abandoned_grandchild(later, impatient):
    with leaks_of("children") as leaks:
        script = "/bin/sleep 99 >/dev/null & echo $!"
        pid = int(subprocess.check_output(script, shell=True, env={}, start_new_session=True))
        later(os.kill, pid, signal.SIGKILL)
        # In the middle of its exec, it has no command line.
        until(lambda: Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"/bin/sleep"))
    assert [("sleep 99" in leak.name, leak.detail) for leak in leaks] == [(True, "still running")]


def test_a_running_childs_own_children_are_its_to_end():
    with subprocess.Popen("sh", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as shell:
        with no_leaks(watch=["children"]):
            shell.stdin.write(b"sleep 99 & echo started\n")
            assert shell.stdout.readline() == b"started\n"
        shell.communicate(b"kill $!; wait\n")


def test_a_child_that_is_dropped_unwaited():
    with leaks_of("children") as leaks:
        child = subprocess.Popen(["true"])
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        del child
    assert told(leaks) == [("true", 'child = subprocess.Popen(["true"])')]
