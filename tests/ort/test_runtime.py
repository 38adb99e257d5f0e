"""Runtime and its sessions, in this process. Unloading is tested in children."""

import _ctypes
import asyncio
import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as stock

import lifeguard
from lifeguard.ort import Runtime
from tests.ort import models
from tests.ort.models import FEED, FOREVER, X
from tests.waiting import LIMIT, in_thread, until

NUMERIC = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
QUIET = {"log_severity_level": 4}


@pytest.fixture(params=[False, True], ids=["resident", "unloading"])
def runtime(request):
    with Runtime(threads=2, unload=request.param) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def plain():
    """One runtime, for the tests to which it does not matter where the calls are made."""
    with Runtime(threads=2) as runtime:
        yield runtime


@pytest.fixture
def slow(runtime):
    return runtime.session(models.slow(), **QUIET)


def echo(session, value):
    [output] = session.run(None, {"x": value})
    return output


def running(session):
    """Start an endless run, and return once it holds its lease."""
    leases = session.handle.leases
    future = in_thread(session.run, None, FOREVER)
    until(lambda: session.handle.leases > leases)
    return future


def assert_cancelled(future):
    assert type(future.exception(LIMIT)) is lifeguard.CallCancelledError


def test_loads_from_bytes_and_paths(runtime, tmp_path):
    path = tmp_path / "my modèl 模型.onnx"
    path.write_bytes(models.tiny())
    for source in (models.tiny(), bytearray(models.tiny()), path, str(path)):
        with runtime.session(source) as session:
            np.testing.assert_array_equal(echo(session, X), 2 * X, strict=True)
    assert session.handle.name == path.name


def test_external_data_is_found_beside_the_model(plain, tmp_path):
    model, path = onnx.load_from_string(models.tiny(3)), tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    with plain.session(path) as session:
        np.testing.assert_array_equal(echo(session, X), 3 * X)


@pytest.mark.parametrize(
    "model",
    [
        models.tiny(),
        models.slow(),
        models.identity(TensorProto.STRING, [None, "width", 3]),
        models.identity(TensorProto.DOUBLE),
        models.identity(TensorProto.BFLOAT16, [1]),
    ],
    ids=["tiny", "slow", "symbolic", "unknown-rank", "bfloat16"],
)
def test_reports_the_signature_as_stock_does(plain, model):
    def signature(session):
        sides = session.get_inputs(), session.get_outputs()
        return [[(each.name, each.type, each.shape) for each in side] for side in sides]

    with plain.session(model) as session:
        assert signature(session) == signature(onnxruntime.InferenceSession(model))


@pytest.mark.parametrize("dtype", NUMERIC.split())
def test_every_type_and_layout(plain, dtype):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype)
    unaligned = np.frombuffer(b"\0" + array.tobytes(), dtype, offset=1)
    repeated = np.broadcast_to(array[0, 0], (5, 4))
    with plain.session(models.identity(helper.np_dtype_to_tensor_dtype(array.dtype))) as session:
        for value in (array, array.T, array[:, ::2, ::-1], array[:0], array[1, 2, 3]):
            np.testing.assert_array_equal(echo(session, value), value, strict=True)
        for value in (unaligned, repeated):
            np.testing.assert_array_equal(echo(session, value), value, strict=True)
        for value in (array.astype(array.dtype.newbyteorder()), array.tolist()):
            np.testing.assert_array_equal(echo(session, value), array, strict=True)


def test_strings(plain):
    words = [["", "Grüße"], ["a\0b\0", "long " * 100]]
    with plain.session(models.identity(TensorProto.STRING)) as session:
        assert echo(session, words).tolist() == words
        assert echo(session, np.array(words, object).T).T.tolist() == words
        assert echo(session, np.array(["é", "bc"])).tolist() == ["é", "bc"]
        assert echo(session, np.array([b"ab", b"c"])).tolist() == ["ab", "c"]
        assert echo(session, ["", ""]).tolist() == ["", ""]
        assert echo(session, "scalar").tolist() == "scalar"
        assert echo(session, np.empty((2, 0), object)).shape == (2, 0)
        with pytest.raises(TypeError, match="'x' holds a NoneType"):
            echo(session, ["a", None])


def test_outputs_come_in_the_order_asked_for_and_defaults_can_be_overridden(plain):
    model = models.build(
        [helper.make_node("Add", ["x", "b"], ["sum"]), helper.make_node("Neg", ["x"], ["minus"])],
        [models.tensor("x", []), models.tensor("b", [])],
        [models.tensor("sum", []), models.tensor("minus", [])],
        [numpy_helper.from_array(np.float32(10), "b")],
    )
    with plain.session(model, **QUIET) as session:
        assert [each.name for each in session.get_overridable_initializers()] == ["b"]
        assert session.run(None, {"x": 1}) == [11, -1]
        assert session.run(["minus", "sum", "minus"], {"b": 2, "x": 1}) == [-1, 3, -1]


def test_other_types_point_to_the_drop_in(plain):
    sequence = helper.make_tensor_sequence_value_info
    model = models.build(
        [
            helper.make_node("SequenceConstruct", ["x"], ["list"]),
            helper.make_node("Cast", ["x"], ["brain"], to=TensorProto.BFLOAT16),
            helper.make_node("Neg", ["x"], ["y"]),
        ],
        [models.tensor("x", [1])],
        [
            sequence("list", TensorProto.FLOAT, [1]),
            models.tensor("brain", [1], TensorProto.BFLOAT16),
            models.tensor("y", [1]),
        ],
    )
    with plain.session(model) as session:
        assert session.run(["y"], {"x": [1]}) == [-1]
        for names, value in [
            (["list"], [1]),
            (["brain"], [1]),
            (["y"], np.zeros(1, "datetime64[s]")),
            (["y"], {1: 1.0}),
        ]:
            with pytest.raises(TypeError, match="InferenceSession"):
                session.run(names, {"x": value})
    with (
        plain.session(models.identity(TensorProto.BFLOAT16)) as session,
        pytest.raises(TypeError, match=r"tensor\(bfloat16\).*InferenceSession"),
    ):
        echo(session, X)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((None, {}), ValueError, r"\['x'\] are missing"),
        ((None, {**FEED, "z": X}), stock.InvalidArgument, "no input is named 'z'"),
        ((["y\0z"], FEED), stock.InvalidArgument, "no output is named"),
        ((None, {"x": X.T}), stock.InvalidArgument, "INVALID_ARGUMENT : Got invalid dimensions"),
        ((None, {"x": X.astype("float64")}), stock.InvalidArgument, "Unexpected input data type"),
        (("y", FEED), TypeError, "output_names"),
        ((None, [X]), TypeError, "mapping"),
        ((None, FEED, onnxruntime.RunOptions()), TypeError, "run_options"),
    ],
)
def test_bad_run(plain, arguments, error, message):
    with plain.session(models.tiny(), **QUIET) as session:
        with pytest.raises(error, match=message):
            session.run(*arguments)
        np.testing.assert_array_equal(echo(session, X), 2 * X)


def test_a_failed_load_leaves_nothing(runtime, tmp_path):
    refs = runtime.handle.refs
    for model, options, error, message in [
        (tmp_path / "absent.onnx", {}, stock.NoSuchFile, "absent.onnx"),
        (b"no model", {}, stock.InvalidProtobuf, "protobuf"),
        (42, {}, TypeError, "path or bytes"),
        ("model\0.onnx", {}, ValueError, "null character"),
        (models.tiny(), {"owner": "me"}, TypeError, "owner"),
        (models.tiny(), {"graph_optimization_level": 7}, ValueError, "graph_optimization_level"),
        (models.tiny(), {"log_severity_level": "high"}, TypeError, "log_severity_level"),
        (models.tiny(), {"config": {"key": 1}}, TypeError, "config"),
    ]:
        with pytest.raises(error, match=message):
            runtime.session(model, **options)
    assert runtime.handle.refs == refs


def test_options_reach_onnx_runtime(plain, capfd):
    level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options = {"enable_cpu_mem_arena": False, "enable_mem_pattern": False, "log_severity_level": 1}
    plain.session(models.tiny(), graph_optimization_level=level, config={"k": "v"}, **options)
    log = capfd.readouterr().err.replace("\0", "")  # on Windows it is written in UTF-16
    for setting in (
        "enable_cpu_mem_arena:0",
        "enable_mem_pattern:0",
        "optimization_level:0",
        "k: v",
    ):
        assert setting in log


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"threads": 0}, ValueError, "threads"),
        ({"threads": 2.0}, TypeError, "threads"),
        ({"threads": True}, TypeError, "threads"),
        ({"owner": "me", "unload": True}, TypeError, "owner"),
        ({"library": "/absent/libonnxruntime.so"}, OSError, "/absent/libonnxruntime.so"),
        ({"library": _ctypes.__file__}, AttributeError, "OrtGetApiBase"),
    ],
)
def test_bad_runtime(arguments, error, message):
    with pytest.raises(error, match=message):
        Runtime(**arguments)


def test_a_conflicting_pool_size_is_refused(plain):
    with pytest.raises(ValueError, match=r"threads=3 conflicts with threads=2.*would ignore"):
        Runtime(threads=3)
    with Runtime() as sharing:
        np.testing.assert_array_equal(echo(sharing.session(models.tiny()), X), 2 * X)
    np.testing.assert_array_equal(echo(plain.session(models.tiny()), X), 2 * X)


@pytest.mark.parametrize("timeout", [0, 0.02])
def test_a_deadline_stops_only_its_run(slow, timeout):
    other = running(slow)
    with pytest.raises(lifeguard.DeadlineError):
        slow.run(None, FOREVER, timeout=timeout)
    assert slow.run(None, models.steps(3), timeout=LIMIT) == [3]
    assert not other.done()
    slow.cancel()
    assert_cancelled(other)
    assert slow.run(None, models.steps(4), interruptible=True) == [4]


def test_submit_and_arun(slow):
    async def main():
        task = asyncio.create_task(slow.arun(None, FOREVER))
        assert await slow.arun(None, models.steps(5)) == [5]
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await slow.aclose(cancel=False)

    assert slow.submit(None, models.steps(2)).result(LIMIT) == [2]
    asyncio.run(main())
    assert slow.handle.destroyed


def test_close_cancels_runs_and_closes_sessions(runtime, slow):
    runs = [running(slow), running(slow)]
    [kept] = slow.run(None, models.steps(7))
    runtime.close()
    assert slow.handle.destroyed
    assert runtime.handle.destroyed
    assert runtime.library.destroyed
    assert kept == 7
    for run in runs:
        assert_cancelled(run)
    with pytest.raises(lifeguard.ClosedError, match="model"):
        slow.run(None, FOREVER)
    with pytest.raises(lifeguard.ClosedError, match=r"ort\.Runtime"):
        runtime.session(models.tiny())


def test_close_without_cancelling_lets_queued_runs_finish(runtime, slow):
    futures = [slow.submit(None, models.steps(20)) for _ in range(40)]
    runtime.close(cancel=False)
    assert runtime.library.destroyed
    assert [future.result(LIMIT) for future in futures] == [[20]] * 40


def test_a_callback_may_close_the_runtime(runtime, slow):
    future = slow.submit(None, FOREVER)
    until(future.running)
    future.add_done_callback(lambda _: runtime.close())
    future.cancel()
    until(lambda: runtime.library.destroyed)


@pytest.mark.parametrize("kind", ["share", "owner"])
def test_what_the_runtime_does_not_own_puts_off_its_teardown(runtime, kind):
    with lifeguard.Scope() as scope:
        if kind == "share":
            session = runtime.session(models.tiny()).share(owner=scope)
        else:
            session = runtime.session(models.tiny(), owner=scope)
        runtime.close()
        assert not runtime.handle.destroyed
        np.testing.assert_array_equal(echo(session, X), 2 * X)
    assert runtime.library.destroyed


def test_a_dropped_session_is_freed(runtime):
    refs = runtime.handle.refs
    runtime.session(models.tiny())
    until(lambda: runtime.handle.refs == refs)


@pytest.mark.lifeguard(allow=["ort.Runtime"])
@pytest.mark.parametrize("unload", [False, True])
def test_sessions_outlive_a_dropped_runtime(unload):
    runtime = Runtime(threads=2, unload=unload)
    session, library = runtime.session(models.tiny()), runtime.library
    with pytest.warns(ResourceWarning, match=r"ort\.Runtime"):
        del runtime
        gc.collect()
    np.testing.assert_array_equal(echo(session, X), 2 * X)
    session.close()
    assert library.destroyed


def test_a_slot_lease_keeps_its_version(runtime):
    with lifeguard.Slot(runtime.session(models.tiny(2))) as slot:
        with slot.lease() as old:
            slot.swap(runtime.session(models.tiny(3)))
            np.testing.assert_array_equal(echo(old, X), 2 * X)
        with slot.lease() as new:
            np.testing.assert_array_equal(echo(new, X), 3 * X)


@pytest.mark.slow
def test_minilm_matches_stock(runtime):
    feed = models.minilm_feed(batch=4, tokens=32)
    [expected] = onnxruntime.InferenceSession(models.minilm()).run(None, feed)
    [output] = runtime.session(models.minilm()).run(None, feed)
    np.testing.assert_array_equal(output, expected, strict=True)


def test_runs_keep_neither_their_arrays_nor_their_options(plain):
    value, wrong = X.copy(), X.astype("float64")
    alive = [weakref.ref(value), weakref.ref(wrong)]
    with plain.session(models.tiny(), **QUIET) as session:
        alive.append(weakref.ref(echo(session, value)))
        with contextlib.suppress(stock.InvalidArgument):
            echo(session, wrong)
        del value, wrong
        assert [each() for each in alive] == [None] * 3
    with plain.session(models.slow(), **QUIET) as session:
        for _ in range(5):
            with pytest.raises(lifeguard.DeadlineError):
                session.run(None, FOREVER, timeout=0.01)
            assert session.run(None, models.steps(2)) == [2]
        assert len(session._engine._run_options) == 1


def test_a_queued_run_waits_for_its_executor(runtime):
    proceed = threading.Event()
    with runtime.session(models.tiny()) as session, ThreadPoolExecutor(1) as executor:
        executor.submit(proceed.wait, LIMIT)
        try:
            dropped, kept = (session.submit(None, models.FEED, executor=executor) for _ in range(2))
            session.submit(None, models.FEED).result(LIMIT)
            assert dropped.cancel() and not kept.done()
            session.close(cancel=False, wait=False)
        finally:
            proceed.set()
        np.testing.assert_array_equal(kept.result(LIMIT), [2 * models.X])


def test_a_run_on_an_executor_can_be_stopped(slow):
    with ThreadPoolExecutor(1) as executor:
        run = slow.submit(None, FOREVER, timeout=0.02, executor=executor)
        assert type(run.exception(LIMIT)) is lifeguard.DeadlineError
