"""InferenceSession on ONNX Runtime's CUDA provider. These need onnxruntime-gpu and a GPU."""

import textwrap

import pytest

from tests.children import run_clean

pytestmark = pytest.mark.skipif(
    "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers(),
    reason="needs onnxruntime-gpu",
)

OPENING = """
import ctypes, os, sys, threading, warnings
import lifeguard, lifeguard.ort, numpy, onnxruntime
from onnx import helper, numpy_helper
from tests.ort import models
from tests.waiting import until

PROVIDER, DEVICE, SIDE = "CUDAExecutionProvider", "cuda", 4096
FEED = {"x": numpy.ones((SIDE, SIDE), "f")}
onnxruntime.set_default_logger_severity(4)
getattr(onnxruntime, "preload_dlls", bool)()

def load(kernels):
    '''A chain of products with the identity matrix.'''
    names = ["x", *map(str, range(kernels - 1)), "y"]
    model = models.build(
        [helper.make_node("MatMul", [a, "I"], [b]) for a, b in zip(names, names[1:])],
        [models.tensor("x", [SIDE, SIDE])],
        [models.tensor("y", [SIDE, SIDE])],
        [numpy_helper.from_array(numpy.eye(SIDE, dtype="f"), "I")],
    )
    session = lifeguard.ort.InferenceSession(model, providers=[PROVIDER])
    assert session.get_providers()[0] == PROVIDER
    return session

def is_right(session):
    return bool((session.run(None, FEED)[0] == 1).all())
"""


def lines(code):
    return run_clean(OPENING + textwrap.dedent(code), timeout=240)


def test_close_during_a_run():
    code = """
        session = load(4000)
        future = session.submit(None, FEED)
        until(future.running)
        session.close()
        print(isinstance(future.exception(), lifeguard.CallCancelledError), is_right(load(2)))
    """
    assert lines(code) == ["True True"]


def test_a_run_after_a_cancelled_one():
    code = """
        session = load(4000)
        try:
            session.run(None, FEED, timeout=0.03)
        except lifeguard.DeadlineError:
            print(is_right(session))
    """
    assert lines(code) == ["True"]


def test_device_memory_comes_back_after_close():
    code = """
        def weights_that_would_fit():
            driver = ctypes.CDLL("nvcuda" if os.name == "nt" else "libcuda.so.1")
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            assert driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
            return free.value / FEED["x"].nbytes

        onnxruntime.OrtValue.ortvalue_from_numpy(numpy.ones(1, "f"), DEVICE)  # makes the context
        with load(2) as session:
            is_right(session)
        before, session = weights_that_would_fit(), load(2)
        binding, inputs = session.io_binding(), session.get_inputs()  # these pin a stock session
        print(is_right(session), before - weights_that_would_fit() >= 1)
        session.close()
        print(before - weights_that_would_fit() < 1)
    """
    assert lines(code) == ["True True", "True"]


def test_an_output_on_the_device_outlives_the_close():
    code = """
        with load(8) as session:
            value = onnxruntime.OrtValue.ortvalue_from_numpy(FEED["x"], DEVICE)
            binding = session.io_binding()
            binding.bind_ortvalue_input("x", value)
            binding.bind_output("y", DEVICE)
            session.run_with_iobinding(binding)
            [output] = binding.get_outputs()
        print(output.device_name() == DEVICE, (output.numpy() == 1).all())
    """
    assert lines(code) == ["True True"]


def test_a_forked_child_is_refused_and_the_parent_goes_on():
    code = """
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork with threads
        session = load(2)
        is_right(session)
        if not (child := os.fork()):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # where the provider prints its failure
            try:
                is_right(session)
            except lifeguard.ForkedError:
                sys.exit(7)
            sys.exit()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), is_right(session))
    """
    assert lines(code) == ["7 True"]


def test_exit_during_a_run():
    code = """
        def serve():
            try:
                while is_right(session):
                    pass
            except (lifeguard.CallCancelledError, lifeguard.ClosedError):
                pass

        session = load(300)
        threading.Thread(target=serve, daemon=True).start()
        until(lambda: session.handle.leases)
    """
    assert lines(code) == []
