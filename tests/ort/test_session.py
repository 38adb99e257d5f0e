"""The guarded session gives what the stock one gives."""

import copy
import inspect
import json
import queue
import threading

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnxruntime.capi import _pybind_state as native

import lifeguard
from lifeguard.ort import InferenceSession
from tests.ort import models
from tests.ort.models import FEED, X
from tests.ort.runs import native_session, until_running, with_threads
from tests.waiting import LIMIT, in_thread

Stock = onnxruntime.InferenceSession
CPU = ["CPUExecutionProvider"]


def needs(method):
    return pytest.mark.skipif(not hasattr(Stock, method), reason=f"onnxruntime has no {method}")


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error), str(error)


def assert_same_run(model, names, feed):
    expected = outcome(Stock(model).run, names, feed)
    with InferenceSession(model) as session:
        for actual in (
            outcome(session.run, names, feed),
            outcome(session.run, names, feed, timeout=LIMIT),
            outcome(lambda: session.submit(names, feed).result()),
        ):
            assert repr(actual) == repr(expected)
    return expected


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLefd", object])
def test_every_tensor_type(dtype):
    values = np.array([["a", "é"], ["", "d"]] if dtype is object else [[0, 1], [1, 0]], dtype)
    model = models.identity(helper.np_dtype_to_tensor_dtype(values.dtype))
    for x in values, values.T[::-1], values[:0], values[0, :1].reshape(()):
        [y] = assert_same_run(model, None, {"x": x})
        np.testing.assert_array_equal(y, x)


def test_sequences_maps_and_optionals():
    floats = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    scores = helper.make_map_type_proto(
        TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    model = models.build(
        [
            helper.make_node("SequenceInsert", ["items", "x"], ["more"]),
            helper.make_node(
                "ZipMap", ["x"], ["scores"], domain="ai.onnx.ml", classlabels_int64s=range(4)
            ),
            helper.make_node("OptionalHasElement", ["maybe"], ["given"]),
        ],
        [
            models.tensor("x", [1, 4]),
            helper.make_value_info("items", helper.make_sequence_type_proto(floats)),
            helper.make_value_info("maybe", helper.make_optional_type_proto(floats)),
        ],
        [
            helper.make_value_info("more", helper.make_sequence_type_proto(floats)),
            helper.make_value_info("scores", helper.make_sequence_type_proto(scores)),
            models.tensor("given", [], TensorProto.BOOL),
        ],
    )
    more, mapped, given = assert_same_run(model, None, {"x": X, "items": [X], "maybe": X})
    assert (len(more), mapped, given) == (2, [{0: 0, 1: 1, 2: 2, 3: 3}], True)
    assert_same_run(model, ["more"], {"x": X, "items": [X]})


@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (None, {}),
        (None, None),
        (["z"], FEED),
        (None, {"x": X, "extra": X}),
        (None, {"x": X.astype(np.int64)}),
        (None, {"x": X[:, :3]}),
        (None, {"x": object()}),
    ],
)
def test_bad_runs_raise_the_stock_errors(names, feed):
    kind, _ = assert_same_run(models.tiny(), names, feed)
    assert issubclass(kind, Exception)


@pytest.mark.parametrize(
    "arguments",
    [("missing.onnx",), (b"not a model",), (7,), (models.tiny(), 7)],
    ids=["missing", "corrupt", "type", "options"],
)
def test_bad_loads_raise_the_stock_errors(arguments):
    assert outcome(InferenceSession, *arguments) == outcome(Stock, *arguments)


def test_a_load_falls_back_as_stock_does(capsys):
    arguments = models.tiny(), None, CPU, [{}, {}]
    Stock(*arguments)
    expected = capsys.readouterr().out
    with InferenceSession(*arguments) as session:
        assert "Falling back" in expected == capsys.readouterr().out
        assert session._enable_fallback is False


@pytest.mark.parametrize(
    ("keywords", "error"),
    [({"after_fork": "never"}, ValueError), ({"owner": 3}, TypeError)],
)
def test_bad_arguments(keywords, error):
    with pytest.raises(error):
        InferenceSession(models.tiny(), **keywords)


def test_it_is_a_stock_session_to_other_packages(tiny_path):
    with InferenceSession(tiny_path, providers=CPU, unknown_keyword=1) as session:
        stock = Stock(tiny_path, providers=CPU)
        assert isinstance(session, Stock)
        assert session.handle.name == "tiny.onnx"
        for name in "_model_path", "_model_bytes", "_providers", "_provider_options":
            assert getattr(session, name) == getattr(stock, name)
        session._providers = session.anything = "mine"
        assert session.get_providers() == "mine"


def test_metadata_matches_and_outlives_the_session():
    model = models.build(
        [helper.make_node("Identity", ["x"], ["y"])],
        [models.tensor("x", ["n", None, 4])],
        [models.tensor("y", None)],
        producer_name="maker",
    )
    stock = Stock(model)
    with InferenceSession(model) as session:
        pass
    for getter in "get_inputs", "get_outputs", "get_overridable_initializers":
        for ours, theirs in zip(getattr(session, getter)(), getattr(stock, getter)(), strict=True):
            assert isinstance(ours, onnxruntime.NodeArg)
            assert (ours.name, ours.type, ours.shape) == (theirs.name, theirs.type, theirs.shape)
            assert str(ours) == str(theirs)
    session.get_inputs()[0].shape[0] = 1
    assert session.get_inputs()[0].shape == ["n", None, 4]
    assert session.get_modelmeta().producer_name == "maker"
    assert session.get_providers() == stock.get_providers()


def test_session_options_are_those_of_the_load():
    options = with_threads(3)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with InferenceSession(models.tiny(), options) as session:
        options.intra_op_num_threads = 1
        seen = session.get_session_options()
        assert seen.intra_op_num_threads == 3
        assert seen.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with InferenceSession(models.tiny(), seen) as second, copy.deepcopy(second) as third:
        assert third.get_session_options().intra_op_num_threads == 3


@needs("get_provider_graph_assignment_info")
def test_placement_details_outlive_the_session():
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with InferenceSession(models.tiny(), options) as session:
        alive = native_session(session)
        [subgraph] = session.get_provider_graph_assignment_info()
        [memory] = session.get_input_memory_infos()
        [device] = session.get_input_epdevices()
    assert alive() is None
    assert [node.op_type for node in subgraph.get_nodes()] == ["Mul"]
    assert [subgraph.ep_name] == [device.ep_name] == CPU
    assert (type(memory), memory.name) == (onnxruntime.OrtMemoryInfo, "Cpu")


def test_ort_values(tiny):
    value = onnxruntime.OrtValue.ortvalue_from_numpy(X)
    [y] = tiny.run_with_ort_values(None, {"x": value})
    feeds, fetches = native.OrtValueVector(), native.OrtValueVector()
    feeds.push_back(value._ortvalue)
    cpu = native.OrtDevice(native.OrtDevice.cpu(), native.OrtDevice.default_memory(), 0)
    tiny.run_with_ortvaluevector(None, ["x"], feeds, ["y"], fetches, [cpu])
    tiny.close()
    assert y.numpy().tolist() == fetches[0].numpy().tolist() == (2 * X).tolist()


def test_profiling(tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "profile")
    with InferenceSession(models.tiny(), options) as session:
        session.run(None, FEED)
        assert session.get_profiling_start_time_ns() > 0
        with open(session.end_profiling()) as profile:
            assert "model_run" in {event["name"] for event in json.load(profile)}


def test_every_stock_method_but_the_getters_of_metadata_refuses_after_close(tiny):
    tiny.close()
    answered = set()
    for name, method in inspect.getmembers(Stock, inspect.isfunction):
        if name.startswith("_"):
            continue
        parameters = list(inspect.signature(method).parameters.values())[1:]
        known = {"input_feed": FEED, "callback": print}
        arguments = [known.get(each.name) for each in parameters if each.default is each.empty]
        try:
            getattr(tiny, name)(*arguments)
        except lifeguard.ClosedError as error:
            assert "tiny" in str(error)
        else:
            answered.add(name)
    assert {name for name in answered if not name.startswith("get_")} == {
        "enable_fallback",
        "disable_fallback",
    }
    assert not answered & {"get_tuning_results", "get_profiling_start_time_ns"}


def test_run_async_calls_back_with_outputs_or_a_message(tiny):
    answers = queue.SimpleQueue()

    def callback(outputs, user_data, message):
        answers.put(([y.tolist() for y in outputs], user_data, message))

    tiny.run_async(None, {"x": X.copy()}, callback, "good")
    assert answers.get(timeout=LIMIT) == ([(2 * X).tolist()], "good", "")
    tiny.run_async(["z"], FEED, callback, "bad")
    outputs, user_data, message = answers.get(timeout=LIMIT)
    assert (outputs, user_data) == ([], "bad")
    assert "Invalid output name" in message
    with pytest.raises(ValueError, match="Required inputs"):
        tiny.run_async(None, {}, callback, None)


def test_close_waits_for_the_callback_of_a_stopped_run_async(slow):
    messages = []
    slow.run_async(None, models.FOREVER, lambda _, __, message: messages.append(message), None)
    until_running()
    slow.close()
    assert messages == ["the run of 'slow' was cancelled"]


def test_a_run_async_callback_may_close_the_session_or_raise(tiny, caplog):
    called = threading.Event()

    def callback(*_):
        tiny.close()
        called.set()
        raise KeyError("in the callback")

    tiny.run_async(None, FEED, callback, None)
    assert called.wait(LIMIT)
    tiny.close()
    assert tiny.handle.destroyed
    assert "in the callback" in caplog.text


def test_set_providers_disturbs_no_run_and_frees_the_old_session_after_it(slow):
    old = native_session(slow)
    run = slow.submit(None, models.FOREVER)
    until_running()
    slow.set_providers(CPU)
    assert slow.run(None, models.steps(3)) == [3]
    assert old() is not None
    assert not run.done()
    run.cancel()
    assert isinstance(run.exception(LIMIT), lifeguard.CallCancelledError)
    assert old() is None


def test_a_failed_set_providers_leaves_the_session_working(tiny):
    with pytest.raises(ValueError, match="same length"):
        tiny.set_providers(CPU, [{}, {}])
    np.testing.assert_array_equal(tiny.run(None, FEED)[0], 2 * X)


def break_provider(session, monkeypatch, before_failing=lambda: None):
    """Make the current native session fail as a broken provider does. A CPU never does that."""
    broken, run = native_session(session), native.InferenceSession.run

    def run_or_fail(self, *args):
        if self is broken():
            before_failing()
            raise native.EPFail("the device has gone")
        return run(self, *args)

    monkeypatch.setattr(native.InferenceSession, "run", run_or_fail)


def test_concurrent_runs_fall_back_once_and_all_succeed(tiny, monkeypatch, capsys):
    break_provider(tiny, monkeypatch, threading.Barrier(4, timeout=LIMIT).wait)
    for run in [in_thread(tiny.run, None, FEED) for _ in range(4)]:
        np.testing.assert_array_equal(run.result(LIMIT)[0], 2 * X)
    ours = capsys.readouterr().out

    stock = Stock(models.tiny())
    break_provider(stock, monkeypatch)
    stock.run(None, FEED)
    assert ours == capsys.readouterr().out

    break_provider(tiny, monkeypatch)
    with pytest.raises(native.EPFail):
        tiny.run(None, FEED)


def test_fallback_can_be_disabled(tiny, monkeypatch):
    break_provider(tiny, monkeypatch)
    tiny.disable_fallback()
    with pytest.raises(native.EPFail):
        tiny.run(None, FEED)
    tiny.enable_fallback()
    np.testing.assert_array_equal(tiny.run(None, FEED)[0], 2 * X)


def test_a_copy_is_a_share(tiny):
    alive = native_session(tiny)
    tiny.label = "kept"
    with copy.copy(tiny) as twin:
        assert twin._sess is alive()
        assert twin.label == "kept"
        tiny.close()
        np.testing.assert_array_equal(twin.run(None, FEED)[0], 2 * X)
    assert alive() is None
