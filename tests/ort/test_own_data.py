"""A session, and a run in a queue, do not change when a file or the caller's array does."""

import asyncio
import copy
import os
import sys
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from lifeguard.ort import InferenceSession
from lifeguard.ort._backend.values import constant
from lifeguard.ort._dropin import loading
from lifeguard.ort._runtime import engine
from tests import children
from tests.ort import models
from tests.ort.models import ZERO, X
from tests.waiting import LIMIT

TRUE = {"x": np.array(True)}


def in_a_subgraph():
    def branch(name):
        weights = numpy_helper.from_array(np.ones(25_000, "f"), f"{name} weights")
        node = helper.make_node("Abs", [weights.name], [name])
        return helper.make_graph([node], name, [], [models.tensor(name, None)], [weights])

    return models.build(
        [helper.make_node("If", ["x"], ["y"], then_branch=branch("a"), else_branch=branch("b"))],
        [models.tensor("x", [], TensorProto.BOOL)],
        [models.tensor("y", None)],
    )


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))


@pytest.mark.skipif(sys.platform == "win32", reason="there ONNX Runtime may read the file instead")
def test_control_a_stock_session_changes_with_its_external_data(tmp_path):
    path = models.save_external(models.layers(), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(path)
    overwrite(tmp_path / "weights.bin")
    assert session.run(None, ZERO)[0].min() == 0


@pytest.mark.parametrize("as_bytes", [False, True], ids=["path", "bytes"])
@pytest.mark.parametrize(
    ("model", "feed"), [(models.layers(), ZERO), (in_a_subgraph(), TRUE)], ids=["main", "subgraph"]
)
def test_overwritten_external_data(load, tmp_path, monkeypatch, model, feed, as_bytes):
    path = models.save_external(model, tmp_path / "model.onnx")
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.chdir(tmp_path)
    unfolded = {"graph_optimization_level": 0}
    if load is InferenceSession:
        unfolded = {"sess_options": onnxruntime.SessionOptions()}
        level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        unfolded["sess_options"].graph_optimization_level = level
    with load(path.read_bytes() if as_bytes else path, **unfolded) as session:
        if load is InferenceSession:
            session.set_providers(["CPUExecutionProvider"])
            assert session._model_path == (None if as_bytes else str(path))
        overwrite(tmp_path / "weights.bin")
        assert session.run(None, feed)[0].min() == 1
        assert sys.platform == "win32" or not os.listdir(temporary)


@pytest.fixture
def during_a_load(monkeypatch):
    """Have something happen just before ONNX Runtime reads the model."""

    def after(action, create):
        def act_and_create(*args, **keywords):
            action()
            return create(*args, **keywords)

        return act_and_create

    def arrange(action):
        monkeypatch.setattr(loading, "stock_init", after(action, loading.stock_init))
        monkeypatch.setattr(engine, "create_session", after(action, engine.create_session))

    return arrange


def test_external_data_that_is_truncated_during_a_load_does_not_kill_the_process(tmp_path):
    code = """
        import os, sys
        from lifeguard.ort import InferenceSession
        from lifeguard.ort._dropin import loading

        def truncate_and_load(*args, real=loading.stock_init, **keywords):
            os.truncate(sys.argv[2], 0)  # as `cp` begins by doing
            real(*args, **keywords)

        loading.stock_init = truncate_and_load
        try:
            InferenceSession(sys.argv[1])
        except RuntimeError as error:
            print(error)
    """
    path = models.save_external(models.layers(), tmp_path / "model.onnx")
    [message] = children.run_clean(code, path, tmp_path / "weights.bin")
    assert "weights.bin' was overwritten while it was being loaded" in message


@pytest.mark.parametrize("name", ["model.onnx", "weights.bin"])
def test_a_file_that_is_written_during_a_load_fails_it(load, tmp_path, during_a_load, name):
    path, written = models.save_external(models.layers(), tmp_path / "model.onnx"), tmp_path / name
    os.utime(written, (0, 0))  # so that the write shows within one tick of the clock
    during_a_load(lambda: written.write_bytes(written.read_bytes()))
    with pytest.raises(RuntimeError, match=f"{name}' was overwritten"):
        load(path)


def test_a_model_that_is_published_by_renaming_during_a_load_is_loaded(
    load, tiny_path, during_a_load
):
    new = tiny_path.with_name("new.onnx")
    new.write_bytes(models.tiny(3))
    during_a_load(lambda: new.replace(tiny_path))
    with load(tiny_path) as session:
        np.testing.assert_array_equal(session.run(None, models.FEED), [3 * X])


def test_a_new_link_to_the_file_does_not_fail_a_later_load(tiny_path, during_a_load):
    with InferenceSession(tiny_path) as session:
        during_a_load(lambda: os.link(tiny_path, tiny_path.with_name("backup.onnx")))
        with copy.deepcopy(session) as twin:
            np.testing.assert_array_equal(twin.run(None, models.FEED), [2 * X])


def test_a_write_to_the_file_fails_a_later_load(tiny_path, during_a_load):
    os.utime(tiny_path, (0, 0))
    with InferenceSession(tiny_path) as session:
        during_a_load(lambda: tiny_path.write_bytes(models.tiny(3)))
        with copy.deepcopy(session) as twin, pytest.raises(RuntimeError, match="changed while"):
            twin.run(None, models.FEED)


def test_data_outside_the_models_folder_is_refused_as_stock_refuses_it(load, tmp_path):
    path = models.save_external(models.layers(), tmp_path / "model.onnx")
    (inner := tmp_path / "inner").mkdir()
    (tmp_path / "weights.bin").rename(tmp_path / "data.bin")
    (inner / "model.onnx").write_bytes(path.read_bytes().replace(b"weights.bin", b"../data.bin"))
    try:
        onnxruntime.InferenceSession(inner / "model.onnx")
    except Exception as stock:
        with pytest.raises(type(stock)):
            load(inner / "model.onnx")
    else:
        pytest.skip("this onnxruntime reads any file that a model names")


def test_an_initializer_is_copied_once_for_all_its_sessions():
    weights, options = np.full(25_000, 3, "f"), onnxruntime.SessionOptions()
    options.add_initializer("w0", onnxruntime.OrtValue.ortvalue_from_numpy(weights))
    stock = onnxruntime.InferenceSession(models.layers(), options)
    with (
        InferenceSession(models.layers(), options) as first,
        InferenceSession(models.layers(), options) as second,
    ):
        weights[:] = 5
        assert [each.run(None, ZERO)[0][0] for each in (first, second, stock)] == [3, 3, 5]
        calls = [each._reference.engine.recipe.options.calls[0] for each in (first, second)]
        assert len({arguments[1].data_ptr() for _, arguments, _ in calls}) == 1


@pytest.mark.parametrize("kind", ["array", "list", "value"])
def test_a_queued_run_has_the_inputs_as_they_were(load, kind):
    x = X.tolist() if kind == "list" else X.copy()
    is_value = kind == "value" and load is InferenceSession
    feed = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(x) if is_value else x}
    refilled = threading.Event()
    with load(models.tiny()) as session, ThreadPoolExecutor(1) as executor:
        executor.submit(refilled.wait, LIMIT)
        future, coroutine = session.submit(None, feed, executor=executor), session.arun(None, feed)
        x[0][:] = [9] * 4
        refilled.set()
        np.testing.assert_array_equal([future.result(LIMIT), asyncio.run(coroutine)], [[2 * X]] * 2)


def test_run_async_has_the_inputs_as_they_were(tiny):
    x, futures = X.copy(), [Future() for _ in range(50)]
    for number, future in enumerate(futures):
        x[:] = number
        tiny.run_async(None, {"x": x}, lambda y, future, _: future.set_result(y[0][0, 0]), future)
    assert [future.result(LIMIT) for future in futures] == list(range(0, 100, 2))


class OnADevice(onnxruntime.OrtValue):
    """A stand-in, whose memory is really the CPU's."""

    def __init__(self, array, device=("cuda", 1)):
        self.memory, self.device, self._numpy_obj = array.copy(), device, None
        self._ortvalue = SimpleNamespace(
            has_value=lambda: True,
            is_tensor=lambda: True,
            data_type=lambda: "tensor(float)",
            element_type=lambda: TensorProto.FLOAT,
            device_name=lambda: device[0],
        )

    def __dlpack_device__(self):
        return 2, self.device[1]

    def numpy(self):
        if self.device[0] != "cuda":
            raise RuntimeError("this device's memory cannot be read")
        return self.memory.copy()


def test_a_queued_run_has_its_own_copy_on_the_same_device(tiny, monkeypatch):
    def from_numpy(array, *device):
        return OnADevice(array, device)

    monkeypatch.setattr(onnxruntime.OrtValue, "ortvalue_from_numpy", from_numpy)
    tiny.run = lambda names, feed: feed["x"]
    value = OnADevice(X)
    coroutine = tiny.arun(None, {"x": value})
    value.memory[:] = 9
    seen = asyncio.run(coroutine)
    assert seen.device == value.device
    np.testing.assert_array_equal(seen.memory, X)


def test_a_queued_run_refuses_a_device_value_that_cannot_be_copied(tiny):
    feed = {"x": OnADevice(X, ("webgpu", 0))}
    for queue in tiny.submit, tiny.arun, partial(tiny.run_async, callback=print, user_data=None):
        with pytest.raises(TypeError, match=r"input 'x' is on webgpu.*call run\(\)"):
            queue(None, feed)


def test_an_initializer_on_a_device_is_refused():
    with pytest.raises(TypeError, match="initializer 'w0' is on cuda"):
        constant("w0", OnADevice(X))


@pytest.mark.skipif(not hasattr(onnxruntime.OrtValue, "from_dlpack"), reason="no DLPack")
def test_an_initializer_from_dlpack_is_copied():
    weights, options = np.full(25_000, 3, "f"), onnxruntime.SessionOptions()
    options.add_initializer("w0", onnxruntime.OrtValue.from_dlpack(weights))
    with InferenceSession(models.layers(), options) as session:
        weights[:] = 5
        assert session.run(None, ZERO)[0][0] == 3
