"""Handles to device memory, around real kernels. These need CuPy and an NVIDIA GPU.

The kernel waits for a flag in pinned host memory and only then reads its buffer, so a test decides
exactly what happens while it runs. Each test has its own process, as CUDA does not survive a fork.
"""

import importlib.util
import os
import textwrap

import pytest

from tests.children import run, run_clean

OPENING = """
import ctypes, os, sys, threading, warnings
import cupy, lifeguard, numpy
from cupy.cuda import runtime

SIZE = 1 << 30
kernel = cupy.RawKernel('''
    extern "C" __global__ void read_late(volatile int *host, volatile unsigned char *buffer) {
        host[0] = 1;
        __threadfence_system();
        while (!host[1]) {}
        host[2] = *buffer;
    }''', "read_late")
kernel.compile()
stream, other_stream = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
host_pointer = runtime.hostAlloc(12, 2)  # cudaHostAllocMapped
host = (ctypes.c_int * 3).from_address(host_pointer)
host[:] = 0, 0, 0

def fill(pointer, value):
    runtime.memsetAsync(pointer, value, 1, other_stream.ptr)
    other_stream.synchronize()
    return pointer

def launch(pointer):
    kernel((1,), (1,), (numpy.uint64(host_pointer), numpy.uint64(pointer)), stream=stream)

def wait_for_start():
    while not host[0]:
        pass

def let_it_end(*_):
    host[1] = 1

def use(handle):
    with handle.lease(on_cancel=let_it_end) as pointer:
        launch(pointer)
        stream.synchronize()

def free(pointer):
    runtime.free(pointer)
    print("freed", flush=True)

def gigabytes_free():
    return runtime.memGetInfo()[0] / SIZE
"""


def program(code):
    return OPENING + textwrap.dedent(code)


@pytest.fixture(scope="module", autouse=True)
def needs_a_gpu():
    if importlib.util.find_spec("cupy") is None:
        pytest.skip("needs CuPy and a GPU")
    if run("import cupy; assert cupy.cuda.runtime.getDeviceCount()").returncode:
        pytest.skip("needs a GPU")


def test_memory_comes_back_when_the_last_share_closes():
    code = """
        before = gigabytes_free()
        for _ in range(20):
            handle = lifeguard.Handle(runtime.malloc(SIZE), runtime.free)
            share = handle.share()
            handle.close()
            shared = before - gigabytes_free()
            share.close()
        print(round(shared), round(before - gigabytes_free()))
    """
    assert run_clean(program(code)) == ["1 0"]


def test_a_function_of_the_driver_as_destructor():
    code = """
        before = gigabytes_free()  # this also makes a context current
        with lifeguard.Library("nvcuda" if os.name == "nt" else "libcuda.so.1") as driver:
            pointer = ctypes.c_void_p()
            assert driver.functions.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(SIZE)) == 0
            handle = lifeguard.Handle(pointer.value, driver.functions.cuMemFree_v2)
        print(round(before - gigabytes_free()), driver.destroyed)
        handle.close()
        print(round(before - gigabytes_free()), driver.destroyed)
    """
    assert run_clean(program(code)) == ["1 False", "0 True"]


# Unlike cudaFree, a pool takes memory back without waiting for the device, and hands it out again.
POOLED = """
    blocks = [cupy.cuda.alloc(512)]
    handle = lifeguard.Handle(fill(blocks[0].ptr, 7), lambda _: blocks.clear())
    if sys.argv[1] == "until the kernel ends":
        threading.Thread(target=use, args=(handle,)).start()
    else:
        with handle.lease() as pointer:
            launch(pointer)
    wait_for_start()
    handle.close()
    reused = cupy.cuda.alloc(512)
    fill(reused.ptr, 9)
    let_it_end()
    stream.synchronize()
    print(host[2])
"""


def test_close_during_a_kernel_stops_it_and_then_frees():
    assert run_clean(program(POOLED), "until the kernel ends") == ["7"]


def test_control_a_lease_that_ends_at_the_launch_protects_nothing():
    assert run_clean(program(POOLED), "until the launch") == ["9"]


def test_a_deadline_stops_a_kernel_and_the_next_one_runs():
    code = """
        def work(pointer):
            launch(pointer)
            stream.synchronize()
            if sys.argv.pop() == "stopped":
                raise RuntimeError("stopped early")
            return host[2]

        with lifeguard.Handle(fill(runtime.malloc(512), 7), free) as handle:
            try:
                lifeguard.call(handle, work, timeout=0.5, cancel=let_it_end)
            except lifeguard.DeadlineError:
                print("deadline", handle.leases)
            print(lifeguard.call(handle, work))
    """
    assert run_clean(program(code), "finished", "stopped") == ["deadline 0", "7", "freed"]


HANDED_TO_THE_STREAM = """
    def destroy(pointer):
        try:
            free(pointer)
        except runtime.CUDARuntimeError as error:
            print(str(error).partition(":")[0])

    with lifeguard.ThreadPool(1) as pool:
        place = {"destroy_on": pool} if sys.argv[1] == "pool" else {}
        handle = lifeguard.Handle(fill(runtime.malloc(512), 7), destroy, **place)
        with handle.lease() as pointer:
            lease = handle.lease(handoff=True)
            launch(pointer)
            stream.launch_host_func(lambda _: lease.release(), None)
        handle.close(wait=False)
        print(handle.destroyed, flush=True)
        let_it_end()
        stream.synchronize()
        handle.close()
    print(host[2])
"""


def test_the_stream_may_end_a_lease():
    assert run_clean(program(HANDED_TO_THE_STREAM), "pool") == ["False", "freed", "7"]


def test_control_cuda_refuses_a_destructor_on_its_own_thread():
    lines = run_clean(program(HANDED_TO_THE_STREAM), "anywhere")
    assert lines == ["False", "cudaErrorNotPermitted", "7"]


def test_exit_during_a_kernel_stops_it_and_then_frees():
    code = """
        handle = lifeguard.Handle(fill(runtime.malloc(512), 7), lambda p: (print(host[2]), free(p)))
        threading.Thread(target=use, args=(handle,), daemon=True).start()
        wait_for_start()
    """
    assert run_clean(program(code)) == ["7", "freed"]


FORKING = """
    import weakref
    warnings.simplefilter("ignore", DeprecationWarning)  # of a fork with threads
    pointer = fill(runtime.malloc(512), 7)
    handle = lifeguard.Handle(pointer, free if sys.argv[1] == "guarded" else None)
    if sys.argv[1] == "unguarded":
        weakref.finalize(handle, free, pointer)
    if not (child := os.fork()):
        try:
            use(handle)
        except lifeguard.ForkedError:
            print("refused", flush=True)
        sys.exit()
    print(os.waitpid(child, 0)[1], flush=True)
    let_it_end()
    use(handle)
    print(host[2], flush=True)
"""
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@needs_fork
def test_a_forked_child_leaves_the_memory_alone():
    assert run_clean(program(FORKING), "guarded") == ["refused", "0", "7", "freed"]


@needs_fork
def test_control_a_finalizer_fails_in_a_forked_child():
    assert "cudaErrorInitializationError" in run(program(FORKING), "unguarded").stderr
