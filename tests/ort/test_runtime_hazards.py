"""Each hazard twice, on a poisoned heap: through the raw C API, and through Runtime."""

import shutil
import subprocess
import sys

import pytest

from tests import children
from tests.ort import models

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on glibc")

CYCLES = 200

PRELUDE = """
    import _ctypes, ctypes, os, sys, threading
    import numpy as np
    import lifeguard
    from lifeguard.ort import Runtime
    from lifeguard.ort._runtime import api as raw, call, env, model

    path, cycles = sys.argv[1], int(sys.argv[2])
    def steps(count):
        return {"steps": np.array(count, np.int64)}

    def raw_session():
        library = ctypes.CDLL(raw.bundled_library())
        library.OrtGetApiBase.restype = ctypes.c_void_p
        api, session = raw.Api(library.OrtGetApiBase()), ctypes.c_void_p()
        model.create_session(api, env.create_env(api, 4), path, model.Options(), session)
        return library, api, session
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("hazards") / "slow.onnx"
    path.write_bytes(models.slow())
    return path


def assert_crashes(code, model, env=None):
    """The child must get as far as the hazard, and die of a signal."""
    result = children.run(PRELUDE + code, model, CYCLES, env=env)
    assert result.stdout.startswith("now"), result.stderr
    assert result.returncode < 0, result.stderr


def test_control_releasing_a_session_during_a_run_crashes(model):
    code = """
    def serve(api, session, began):
        began.set()
        call.run(api, session, None, ["y"], steps(2000))

    for _ in range(cycles):
        library, api, session = raw_session()
        began = threading.Event()
        thread = threading.Thread(target=serve, args=(api, session, began))
        thread.start()
        began.wait()
        assert call.run(api, session, None, ["y"], steps(20)) == [20]
        print("now", flush=True)
        api.ReleaseSession(session)
        thread.join()
    """
    assert_crashes(code, model)


def test_closing_a_session_during_a_run_is_clean(model):
    code = """
    stopped_inside = []
    def serve(session, began):
        began.set()
        try:
            session.run(None, steps(2**62))
        except (lifeguard.CallCancelledError, lifeguard.ClosedError) as error:
            stopped_inside.append(error.__cause__ is not None)

    with Runtime(threads=2) as runtime:
        # Only a close that stopped a run inside ONNX Runtime counts as a cycle.
        while sum(stopped_inside) < cycles:
            session = runtime.session(path, log_severity_level=4)
            began = threading.Event()
            thread = threading.Thread(target=serve, args=(session, began))
            thread.start()
            began.wait()
            assert session.run(None, steps(2)) == [2]
            session.close()
            assert session.handle.destroyed
            thread.join()
    print(sum(stopped_inside))
    """
    assert children.run_clean(PRELUDE + code, model, CYCLES, timeout=200) == [str(CYCLES)]


# glibc refuses to unmap a library while a thread has a C++ thread_local of it to destroy, which
# turns this crash into a leak. Preloading this takes that net away, by charging each such
# destructor to another library, and leaves a dlclose that does as it is told.
UNPIN = """
    #define _GNU_SOURCE
    #include <dlfcn.h>
    static int here;
    int __cxa_thread_atexit_impl(void *destructor, void *object, void *library) {
        int (*next)(void *, void *, void *) = dlsym(RTLD_NEXT, "__cxa_thread_atexit_impl");
        return next(destructor, object, &here);
    }
"""

UNLOAD_UNDER_THE_POOL = """
    before = len(os.listdir("/proc/self/task"))
    library, api, session = raw_session()
    assert call.run(api, session, None, ["y"], steps(20)) == [20]
    api.ReleaseSession(session)
    print("now", flush=True)
    _ctypes.dlclose(library._handle)
    with open("/proc/self/maps") as maps:
        print("libonnxruntime.so" in maps.read(), len(os.listdir("/proc/self/task")) - before)
"""


@pytest.fixture(scope="module")
def unpinned(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    path = tmp_path_factory.mktemp("unpin") / "libunpin.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", path, "-", "-ldl"]
    subprocess.run(command, input=UNPIN, text=True, check=True)
    return {"LD_PRELOAD": str(path)}


def test_control_unloading_under_the_pool_crashes(model, unpinned):
    assert_crashes(UNLOAD_UNDER_THE_POOL, model, env=unpinned)


@pytest.mark.slow
def test_control_glibc_keeps_the_library_and_its_threads_instead(model):
    assert children.run_clean(PRELUDE + UNLOAD_UNDER_THE_POOL, model, 1) == ["now", "True 3"]


@pytest.mark.slow
def test_unloading_a_runtime_with_a_pool_is_clean(model, unpinned):
    code = """
    from tests.waiting import until
    def threads():
        # Less those of lifeguard's cache, which end by themselves once they are idle.
        cached = sum(thread.name == "lifeguard" for thread in threading.enumerate())
        return len(os.listdir("/proc/self/task")) - cached
    before = threads()
    for cycle in range(cycles):
        with Runtime(threads=4, unload=True) as runtime:
            session = runtime.session(path)
            [output] = session.run(None, steps(cycle % 5))
        with open("/proc/self/maps") as maps:
            assert "libonnxruntime.so" not in maps.read()
        until(lambda: threads() == before)
        assert output == cycle % 5
    print(cycle + 1)
    """
    lines = children.run_clean(PRELUDE + code, model, CYCLES, env=unpinned, timeout=250)
    assert lines == [str(CYCLES)]
