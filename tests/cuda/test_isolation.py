"""A worker's device memory comes back however it ends. These need CuPy and an NVIDIA GPU."""

import textwrap

import pytest

from tests.children import run_clean
from tests.cuda.test_device_memory import needs_a_gpu  # noqa: F401  (it is automatic)

OPENING = """
import ctypes, time
import cupy, lifeguard

GIB = 1 << 30

class Model:
    def __init__(self):
        self.weights = cupy.ones(4 * GIB, cupy.uint8)
        self.spin = cupy.RawKernel(
            'extern "C" __global__ void spin(volatile char *flag) { while (*flag) {} }', "spin"
        )
        self.spin.compile()

    def run(self):
        return int(self.weights[:10].sum())

    def stick(self):
        self.spin((1,), (1,), (self.weights,))
        cupy.cuda.Device().synchronize()

    def crash(self):
        ctypes.string_at(0)

def taken():
    return round((at_first - cupy.cuda.runtime.memGetInfo()[0]) / GIB - 0.25)

at_first = cupy.cuda.runtime.memGetInfo()[0]
"""


def run(body):
    return run_clean(OPENING + textwrap.dedent(body), timeout=120)


@pytest.mark.parametrize("method", ["stick", "crash"])
def test_device_memory_is_free_once_a_dead_workers_handle_has_closed(method):
    lines = run(f"""
        model = lifeguard.isolate(Model)
        print(model.run(), taken())
        try:
            with lifeguard.deadline(1):
                model.{method}()
        except lifeguard.LifeguardError as error:
            print(type(error).__name__)
        while not model.closed:
            time.sleep(0.001)
        print(taken())
    """)
    assert lines == ["10 4", "DeadlineError" if method == "stick" else "CrashedError", "0"]


def test_a_new_worker_has_a_working_device_after_a_kernel_that_never_ends():
    lines = run("""
        with lifeguard.isolate(Model, restart=True) as model:
            for _ in range(3):
                try:
                    with lifeguard.deadline(0.2):
                        model.stick()
                except lifeguard.DeadlineError:
                    print(model.run(), taken())
        print(taken())
    """)
    assert lines == ["10 4"] * 3 + ["0"]


def test_control_in_one_process_dropping_the_model_frees_nothing():
    assert run("Model().run(); print(taken())") == ["4"]
