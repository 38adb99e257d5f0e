import numpy as np
import onnxruntime
import pytest

import lifeguard
from lifeguard.ort import InferenceSession
from tests import children
from tests.ort import models
from tests.ort.models import FOREVER, X
from tests.ort.runs import native_session, until_running
from tests.waiting import LIMIT, in_thread


class Labelled(onnxruntime.IOBinding):
    def __init__(self, session):
        super().__init__(session)
        self.label = "mine"


def bind(binding):
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    return binding


@pytest.mark.parametrize("make", [InferenceSession.io_binding, onnxruntime.IOBinding, Labelled])
def test_a_binding_works_until_its_session_closes(tiny, make):
    alive = native_session(tiny)
    binding = bind(make(tiny))
    assert isinstance(binding, make if isinstance(make, type) else onnxruntime.IOBinding)
    tiny.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], 2 * X)
    np.testing.assert_array_equal(binding._iobinding.get_outputs()[0].numpy(), 2 * X)
    tiny.close()
    assert alive() is None
    for use in bind, type(binding).get_outputs, tiny.run_with_iobinding:
        with pytest.raises(lifeguard.ClosedError, match="tiny"):
            use(binding)
    with pytest.raises(lifeguard.ClosedError):
        make(tiny)


@pytest.mark.parametrize("load", [InferenceSession, onnxruntime.InferenceSession])
def test_a_later_run_writes_to_the_values_that_a_binding_gave_out(load):
    session = load(models.tiny())
    binding = bind(session.io_binding())
    session.run_with_iobinding(binding)
    [first], [second] = binding.get_outputs(), binding.get_outputs()
    binding.bind_cpu_input("x", 3 * X)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal([first.numpy(), second.numpy()], [6 * X, 6 * X])


def test_a_stock_sessions_binding_is_untouched():
    session = onnxruntime.InferenceSession(models.tiny())
    binding = bind(session.io_binding())
    assert type(binding) is onnxruntime.IOBinding
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], 2 * X)


def test_a_binding_keeps_a_dropped_session():
    session = InferenceSession(models.tiny())
    alive = native_session(session)
    binding = session.io_binding()
    del session
    bind(binding)
    assert alive() is not None
    del binding
    assert alive() is None


def test_an_error_from_a_binding_does_not_keep_the_session(tiny):
    alive = native_session(tiny)
    binding = tiny.io_binding()
    with pytest.raises(RuntimeError) as caught:
        binding.bind_cpu_input("nothing", X)
    tiny.close()
    assert "nothing" in str(caught.value)
    assert alive() is None


def test_close_stops_a_bound_run(slow):
    binding = slow.io_binding()
    binding.bind_cpu_input("steps", FOREVER["steps"].reshape(1))
    binding.bind_output("y")
    run = in_thread(slow.run_with_iobinding, binding)
    until_running()
    slow.close()
    assert type(run.exception(LIMIT)) is lifeguard.CallCancelledError


def test_what_is_kept_after_close_is_safe_on_a_poisoned_heap():
    lines = children.run_clean(
        """
        import numpy as np, onnxruntime
        from onnx import helper, numpy_helper
        import lifeguard
        from lifeguard.ort import InferenceSession
        from tests.ort import models

        weights = np.full(1000, 7, np.float32)
        model = models.build(
            [helper.make_node("Neg", ["x"], ["y"]), helper.make_node("Abs", ["w"], ["constant"])],
            [models.tensor("x", [1, 4])],
            [models.tensor("y", [1, 4]), models.tensor("constant", [1000])],
            [numpy_helper.from_array(weights, "w")],
        )
        for _ in range(5):
            with InferenceSession(model) as session:
                binding = onnxruntime.IOBinding(session)
                binding.bind_cpu_input("x", models.X)
                binding.bind_output("y")
                binding.bind_output("constant")
                session.run_with_iobinding(binding)
                value = onnxruntime.OrtValue.ortvalue_from_numpy(models.X)
                values = binding.get_outputs(), session.run_with_ort_values(None, {"x": value})
                arrays = session.run(None, models.FEED)
                infos = getattr(session, "get_input_memory_infos", list)()
                session.set_providers(["CPUExecutionProvider"])
                binding.bind_cpu_input("x", models.X)
            for y, constant in arrays, *([each.numpy() for each in pair] for pair in values):
                assert (y == -models.X).all() and (constant == weights).all()
            assert all(info.name == "Cpu" for info in infos)
            try:
                binding.bind_cpu_input("x", models.X)
            except lifeguard.ClosedError:
                print("refused")
        """
    )
    assert lines == ["refused"] * 5
