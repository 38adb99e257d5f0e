"""Whatever native code points into stays alive. Each case runs on a poisoned heap."""

import gc
import textwrap
import weakref

import numpy as np
import onnxruntime
import pytest

from lifeguard.ort import InferenceSession
from tests import children
from tests.ort import models

SETUP = """
import gc, sys, weakref
import numpy as np
from lifeguard.ort import InferenceSession, Runtime
import onnxruntime
from onnxruntime import OrtValue, SessionOptions
from onnxruntime.capi._pybind_state import OrtValueVector
from onnx import helper
from tests.ort import models

load = InferenceSession if sys.argv[1] == "guarded" else onnxruntime.InferenceSession
echo = models.build(
    [helper.make_node("Neg", ["x"], ["y"])],
    [models.tensor("x", [5000])],
    [models.tensor("x", [5000]), models.tensor("y", [5000])],
)
def full(value, size=5000):
    return np.full(size, value, "f")
def value(number, size=5000):
    return OrtValue.ortvalue_from_numpy(full(number, size))
def report(array, expected):
    print("right" if (array == expected).all() else "garbage")
"""

BORROWING = {
    "session.use_ort_model_bytes_directly": "1",
    "session.use_ort_model_bytes_for_initializers": "1",
}

ECHOED_VALUE = """
    output = load(echo).run_with_ort_values(None, {"x": value(3)})[0].numpy()
    report(output, 3)
"""
ORT_BYTES = f"""
    options = SessionOptions()
    for entry in {BORROWING}.items():
        options.add_session_config_entry(*entry)
    with open(sys.argv[2], "rb") as file:
        session = load(file.read(), options)
    report(session.run(None, models.ZERO)[0], 1)
"""
FAILED_REBIND = """
    session = load(echo)
    binding = session.io_binding()
    binding.bind_cpu_input("x", full(3))
    binding.bind_output("y")
    try:
        binding.bind_cpu_input("x", object())
    except RuntimeError:
        session.run_with_iobinding(binding)
    report(binding.copy_outputs_to_cpu()[0], -3)
"""
BOUND_OUTPUTS = """
    session = load(echo)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", kept := value(3))
    binding.bind_output("x")
    binding.bind_ortvalue_output("y", also_kept := value(0))
    if load is InferenceSession:
        del kept, also_kept
    session.run_with_iobinding(binding)
    kept = also_kept = None
    binding.clear_binding_inputs()
    x, y = (output.numpy() for output in binding.get_outputs())
    del binding, session
    report(np.concatenate([x, -y]), 3)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = path = str(tmp_path_factory.mktemp("ort") / "model.ort")
    InferenceSession(models.layers(), options).close()

    def run(side, *bodies):
        return children.run_clean(SETUP + "".join(map(textwrap.dedent, bodies)), side, path)

    return run


def test_control_a_stock_session_reads_freed_memory(run):
    assert run("stock", ECHOED_VALUE, ORT_BYTES, FAILED_REBIND, BOUND_OUTPUTS) == ["garbage"] * 4


def test_a_guarded_session_does_not(run):
    assert run("guarded", ECHOED_VALUE, ORT_BYTES, FAILED_REBIND, BOUND_OUTPUTS) == ["right"] * 4


def test_the_other_ways_in(run):
    lines = run(
        "guarded",
        f"""
        session = load(echo)
        report(session.run(["y", "x"], {{"x": full(3)}})[1], 3)
        report(session.submit(None, {{"x": full(3)}}).result()[0], 3)

        feeds, fetches, kept = OrtValueVector(), OrtValueVector(), value(3)
        feeds.push_back(kept._ortvalue)
        cpu = onnxruntime.OrtDevice.make("cpu", 0)._get_c_device()
        session.run_with_ortvaluevector(None, ["x"], feeds, ["x"], fetches, [cpu])
        del kept
        report(fetches[0].numpy(), 3)

        options, values = SessionOptions(), [value(7, 25_000)]
        options.add_initializer("w0", values[0])
        session = load(models.layers(), options)
        del options, values
        session.set_providers(["CPUExecutionProvider"])
        report(session.run(None, models.ZERO)[0], 7)

        with Runtime(threads=1) as runtime, open(sys.argv[2], "rb") as file:
            session = runtime.session(bytearray(file.read()), config={BORROWING})
            report(session.run(None, models.ZERO)[0], 1)
        """,
    )
    assert lines == ["right"] * 5


def test_arrays_from_a_value_keep_the_array_that_it_borrows(run):
    body = """
        report(value(3).numpy(), 3)
        report(np.from_dlpack(value(3)) if hasattr(OrtValue, "__dlpack__") else full(3), 3)
        report(OrtValue.numpy.__wrapped__(value(3)), 3)  # the control
    """
    assert run("guarded", body) == ["right", "right", "garbage"]


def test_a_sequence_that_is_also_an_input_outlives_it(run):
    body = """
        sequence = helper.make_tensor_sequence_value_info("s", 1, None)
        length = helper.make_node("SequenceLength", ["s"], ["n"])
        model = models.build([length], [sequence], [sequence, models.tensor("n", [], 7)])
        report(load(model).run(["s"], {"s": [full(3)]})[0][0], 3)
    """
    assert run("guarded", body) == ["right"]


def ones():
    array = np.ones(4, "f")
    return onnxruntime.OrtValue.ortvalue_from_numpy(array), weakref.ref(array)


def test_options_keep_the_values_of_a_list_that_is_emptied():
    options = onnxruntime.SessionOptions()
    *values, alive = ones()
    options.add_external_initializers(["w"], values)
    values.clear()
    assert alive() is not None
    del options
    assert alive() is None


def test_run_options_keep_their_adapters():
    options, adapter = onnxruntime.RunOptions(), onnxruntime.LoraAdapter()
    options.add_active_adapter(adapter)
    alive = weakref.ref(adapter)
    del adapter
    assert alive() is not None
    del options
    assert alive() is None


@pytest.mark.parametrize("holder", ["options", "binding"])
def test_a_value_that_refers_to_its_holder_is_collected(tiny, holder):
    value, alive = ones()
    if holder == "options":
        value.holder = onnxruntime.SessionOptions()
        value.holder.add_initializer("w", value)
    else:
        value.holder = tiny.io_binding()
        value.holder.bind_ortvalue_input("x", value)
    del value
    gc.collect()
    assert alive() is None


def test_a_session_that_its_arguments_refer_to_is_collected():
    class Options(onnxruntime.SessionOptions):
        pass

    options = Options()
    providers = [("CPUExecutionProvider", {"anything": options})]
    options.session = InferenceSession(models.tiny(), options, providers, context=options)
    alive = weakref.ref(options.session._sess)
    del options, providers
    gc.collect()
    assert alive() is None
