"""What a Runtime does to its process: threads, mappings, memory, exit and fork."""

import shutil
import subprocess
import sys

import pytest

from lifeguard.ort import Runtime
from tests import children
from tests.ort import models

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Arguments: a file with models.slow(), then whatever the test adds.
PRELUDE = """
    import os, sys, threading, warnings
    import numpy as np
    import lifeguard
    from lifeguard.ort import Runtime
    from tests.waiting import until

    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    def load(runtime):
        return runtime.session(sys.argv[1], log_severity_level=4)
    def steps(count):
        return {"steps": np.array(count, np.int64)}
    def threads():
        return len(os.listdir("/proc/self/task"))
    def mapped():
        with open("/proc/self/maps") as maps:
            return "libonnxruntime.so" in maps.read()
    def resident():
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("runtime") / "slow.onnx"
    path.write_bytes(models.slow())
    return path


def test_sessions_share_a_pool_that_goes_with_the_runtime(model):
    code = """
    before = threads()
    for size in (4, 3):
        with Runtime(threads=size) as runtime:
            sessions = [load(runtime) for _ in range(50)]
            until(lambda: threads() - before == size - 1)  # each load had a thread of its own
            print(threads() - before)
            assert all(session.run(None, steps(2)) == [2] for session in sessions)
        until(lambda: threads() == before)
    """
    assert children.run_clean(PRELUDE + code, model) == ["3", "2"]


def test_unload_leaves_no_thread_and_no_mapping(model):
    code = """
    before = threads()
    def close_directly(runtime, scope): runtime.close()
    def close_the_owner(runtime, scope): scope.close()
    def shut_down(runtime, scope): lifeguard.shutdown()
    for close in (close_directly, close_the_owner, shut_down):
        with lifeguard.Scope() as scope:
            runtime = Runtime(threads=4, unload=True, owner=scope)
            session = load(runtime)
            [output] = session.run(None, steps(5))
            endless = session.submit(None, steps(2**62))
            until(endless.running)
            assert mapped() and runtime.library.mapped
            close(runtime, scope)
            print(mapped(), runtime.library.mapped, output, type(endless.exception()).__name__)
        until(lambda: threads() == before)
    with Runtime(threads=4, unload=True) as runtime:
        session = load(runtime)
        session.run(None, steps(5))
    print(sum(thread.name.startswith("ort-") for thread in threading.enumerate()), mapped())
    until(lambda: threads() == before)  # lifeguard's timer ends by itself
    """
    lines = children.run_clean(PRELUDE + code, model)
    assert lines == ["False False 5.0 CallCancelledError"] * 3 + ["0 False"]


@pytest.mark.slow
def test_memory_is_flat_over_a_hundred_unloads(model):
    code = """
    def cycle():
        with Runtime(threads=4, unload=True) as runtime:
            assert load(runtime).run(None, steps(5)) == [5]
        assert not mapped()
    for _ in range(10):
        cycle()
    before = resident()
    for _ in range(100):
        cycle()
    print(resident() / before)
    """
    # With an arena for each thread, what malloc holds back would drown a small leak.
    env = {**children.UNPOISONED, "MALLOC_ARENA_MAX": "1"}
    [growth] = children.run_clean(PRELUDE + code, model, env=env, timeout=200)
    assert float(growth) < 1.05


@pytest.mark.parametrize("unload", [False, True])
def test_exit_with_daemon_threads_running_and_loading(model, unload):
    code = f"""
    runtime = Runtime(threads=3, unload={unload})
    session = load(runtime)
    loaded = threading.Event()
    def keep_loading():
        while True:
            load(runtime).close()
            loaded.set()
    threading.Thread(target=session.run, args=(None, steps(2**62)), daemon=True).start()
    threading.Thread(target=keep_loading, daemon=True).start()
    until(lambda: session.handle.leases)
    loaded.wait()
    print("leaving")
    """
    assert children.run_clean(PRELUDE + code, model) == ["leaving"]


def test_a_forked_child_is_refused_and_exits_cleanly(model):
    code = """
    for unload in (False, True):
        with Runtime(threads=3, unload=unload) as runtime:
            session = load(runtime)
            session.run(None, steps(1))
            sys.stdout.flush()
            if not (pid := os.fork()):
                run = lambda: session.run(None, steps(1))
                for attempt in (run, lambda: load(runtime), Runtime):
                    try:
                        attempt()
                    except lifeguard.ForkedError:
                        print("refused")
                sys.exit(7)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), *session.run(None, steps(2)))
    sys.stdout.flush()
    if not (pid := os.fork()):
        with Runtime(threads=2) as runtime:
            print(*load(runtime).run(None, steps(3)))
        sys.exit()
    print(os.waitpid(pid, 0)[1])
    """
    lines = children.run_clean(PRELUDE + code, model)
    assert lines == (["refused"] * 3 + ["7 2.0"]) * 2 + ["3.0", "0"]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_library_that_is_too_old_is_refused(tmp_path):
    source = """
        static const void *get_api(unsigned version) { __builtin_trap(); }
        static const char *get_version(void) { return "1.16.3"; }
        static const void *const base[] = {get_api, get_version};
        const void *OrtGetApiBase(void) { return base; }
    """
    path = tmp_path / "libancient.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", path, "-"]
    subprocess.run(command, input=source, text=True, check=True)
    with pytest.raises(RuntimeError, match=r"ONNX Runtime 1\.16\.3; .* came with 1\.17"):
        Runtime(path, unload=True)
    with open("/proc/self/maps") as maps:
        assert path.name not in maps.read()


def test_an_env_that_another_package_made_is_named(model):
    code = """
    import ctypes
    from lifeguard.ort._runtime.library import bundled_library

    pointer = ctypes.c_void_p
    get_base = ctypes.CDLL(bundled_library()).OrtGetApiBase
    get_base.restype = ctypes.POINTER(pointer)
    table = ctypes.CFUNCTYPE(ctypes.POINTER(pointer), ctypes.c_uint32)(get_base()[0])(17)
    create_env = ctypes.CFUNCTYPE(pointer, ctypes.c_int, ctypes.c_char_p, pointer)(table[3])
    create_env(4, b"other", ctypes.byref(pointer()))
    with Runtime() as runtime:
        load(runtime)
    """
    assert "RuntimeError: another package has" in children.run(PRELUDE + code, model).stderr
