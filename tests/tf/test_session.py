import asyncio
import pickle
import re

import numpy as np
import pytest

import lifeguard
from tests.children import ROOT
from tests.tf.models import FEATURES, FOREVER, NUMERIC, WORDS
from tests.waiting import LIMIT, in_thread, until

pytest.importorskip("google.protobuf")
from lifeguard.tf import Session, TensorFlowError

pytestmark = pytest.mark.slow

X = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture
def session(graph_path):
    with Session.from_graph_def(graph_path.read_bytes()) as session:
        yield session


@pytest.fixture(scope="module")
def served(saved_model):
    with Session.from_saved_model(saved_model) as session:
        yield session


def running(session, output="count", feed=FOREVER):
    """Start a run on another thread, and return once TensorFlow is executing it."""
    future = in_thread(session.run, [output], feed)
    session.run(["started"], {}, timeout=LIMIT)
    return future


def echo(session, dtype, value):
    return session.run([f"{dtype}_out"], {f"{dtype}_in": value})[0]


def test_saved_model_gives_what_tensorflow_does(served, folder):
    expected = pickle.loads((folder / "expected.pickle").read_bytes())
    assert served.input_names == ["features", "words"]
    assert served.output_names == ["label", "scores", "words"]
    outputs = served.run(None, {"features": FEATURES, "words": WORDS})
    for name, output in zip(served.output_names, outputs, strict=True):
        np.testing.assert_array_equal(output, expected[name], strict=True)


def test_another_signature_may_use_one_name_on_both_sides(saved_model):
    with Session.from_saved_model(str(saved_model), signature="negate") as session:
        assert session.run(["x"], {"x": [1, 2]})[0].tolist() == [-1, -2]


def test_the_example_in_the_docs(saved_model):
    page = (ROOT / "docs" / "tensorflow.md").read_text(encoding="utf-8")
    [example] = re.findall(r"(?s)```python notest\n(.*?)```", page)
    names = {}
    exec(example.replace('"saved_model"', repr(str(saved_model))), names)
    assert names["scores"].shape == (2, 3)


def test_tensor_names(session):
    y, again, left, right = session.run(["y", "y:0", "halves", "halves:1"], {"x:0": X})
    np.testing.assert_array_equal(y, 2 * X, strict=True)
    np.testing.assert_array_equal(again, y)
    np.testing.assert_array_equal(np.hstack([left, right]), X)


@pytest.mark.parametrize("dtype", NUMERIC)
def test_every_type_and_layout(session, dtype):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype)
    for value in (array, array.T, array[:, ::2, ::-1], array[:0], array[1, 2, 3]):
        np.testing.assert_array_equal(echo(session, dtype, value), value, strict=True)
    swapped = array.astype(array.dtype.newbyteorder())
    np.testing.assert_array_equal(echo(session, dtype, swapped), array, strict=True)


def test_strings(session):
    items = [b"", b"\xff\0binary\0", b"long " * 100]
    assert echo(session, "string", items).tolist() == items
    assert echo(session, "string", np.array([["é"], ["b"]])).tolist() == [["é".encode()], [b"b"]]
    assert echo(session, "string", "scalar").tolist() == b"scalar"
    assert echo(session, "string", np.empty((0, 2), object)).shape == (0, 2)


def test_an_input_that_tensorflow_keeps_stays_whole(session):
    assert session.run(["put"], {"item": "kept " * 100}) == [None]
    assert session.run(["take"], {})[0].item() == b"kept " * 100


def test_outputs_outlive_the_session(session):
    [y] = session.run(["y"], {"x": X})
    session.close()
    assert session.handle.destroyed
    assert y.flags.owndata
    np.testing.assert_array_equal(y, 2 * X)
    with pytest.raises(lifeguard.ClosedError, match=r"tf\.Session"):
        session.run(["y"], {"x": X})


def test_errors_carry_the_code_and_message(session):
    with pytest.raises(TensorFlowError, match=r"(?s)INVALID_ARGUMENT: .*\[odd\] \[7\]") as caught:
        session.run(["even"], {"number": 7})
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.code, copy.message) == (3, caught.value.message)
    assert session.run(["even"], {"number": 8}) == [8]


@pytest.mark.parametrize(
    ("names", "feed", "error", "message"),
    [
        (None, {"x": X}, ValueError, "declares no outputs"),
        ("y", {"x": X}, TypeError, "list of str"),
        (["nothing"], {"x": X}, ValueError, "no tensor or operation 'nothing'"),
        (["y\0z"], {"x": X}, ValueError, "no tensor or operation"),
        (["y:1"], {"x": X}, ValueError, "has 1 results"),
        (["y"], [X], TypeError, "mapping"),
        (["y"], {0: X}, TypeError, "named by a str"),
        (["y"], {}, TensorFlowError, "must feed a value"),
        (["y"], {"x": X.T}, ValueError, r"shape \(4, 2\); expected \(None, 4\)"),
        (["y"], {"x": X[0]}, ValueError, r"shape \(4,\)"),
        (["y"], {"x": X.astype("float64")}, TensorFlowError, "float.*double"),
        (["y"], {"x": X.astype("datetime64[s]")}, TypeError, "dtype datetime64"),
        (["y"], {"put": X}, ValueError, "cannot be fed"),
        (["string_out"], {"string_in": [None]}, TypeError, "holds a NoneType"),
        (["bfloat16_out"], {}, TypeError, "type that numpy lacks"),
    ],
)
def test_bad_run(session, names, feed, error, message):
    with pytest.raises(error, match=message):
        session.run(names, feed)
    assert session.handle.leases == 0


@pytest.mark.parametrize(
    ("timeout", "error"),
    [(-1, ValueError), (float("nan"), ValueError), ("1", TypeError), (True, TypeError)],
)
def test_bad_timeout(session, timeout, error):
    with pytest.raises(error, match="timeout"):
        session.run(["y"], {"x": X}, timeout=timeout)


def test_unknown_signature_key(served):
    with pytest.raises(ValueError, match=r"no input 'x'; it has \['features', 'words'\]"):
        served.run(None, {"x": X})


def test_a_failed_load_leaves_nothing(saved_model, tmp_path):
    with lifeguard.Scope() as owner:
        empty = owner.refs
        with pytest.raises(TensorFlowError, match="NOT_FOUND"):
            Session.from_saved_model(tmp_path / "absent", owner=owner)
        with pytest.raises(TensorFlowError, match="train"):
            Session.from_saved_model(saved_model, tags=["train"], owner=owner)
        with pytest.raises(ValueError, match=r"it has \['negate', 'serving_default'\]"):
            Session.from_saved_model(saved_model, signature="other", owner=owner)
        with pytest.raises(TensorFlowError, match="Invalid GraphDef"):
            Session.from_graph_def(b"no graph", owner=owner)
        assert owner.refs == empty


def test_bad_load_arguments(saved_model):
    with pytest.raises(TypeError, match="tags"):
        Session.from_saved_model(saved_model, tags="serve")
    with pytest.raises(ValueError, match="null character"):
        Session.from_saved_model(f"{saved_model}\0x")
    with pytest.raises(TypeError, match="owner"):
        Session.from_saved_model(saved_model, owner="me")
    with pytest.raises(TypeError, match="serialised GraphDef"):
        Session.from_graph_def("graph.pb")
    with pytest.raises(TypeError, match="from_saved_model"):
        Session()


@pytest.mark.parametrize("timeout", [0, 1e-9, 0.05])
def test_a_deadline_stops_only_its_run(session, timeout):
    other = in_thread(session.run, ["take"], {})
    with pytest.raises(lifeguard.DeadlineError):
        session.run(["count"], FOREVER, timeout=timeout)
    session.run(["put"], {"item": "still here"})
    assert other.result(LIMIT)[0].item() == b"still here"


@pytest.mark.parametrize("timeout", [LIMIT, 1e18, float("inf")])
def test_a_distant_deadline_is_harmless(session, timeout):
    assert session.run(["count"], {"steps": 1000}, timeout=timeout) == [1000]


def test_close_cancels_and_drains(session):
    runs = [running(session) for _ in range(3)]
    session.close()
    assert session.handle.destroyed
    assert [type(run.exception(LIMIT)) for run in runs] == [lifeguard.CallCancelledError] * 3


def test_close_without_cancelling_waits(session):
    run = running(session)
    with pytest.raises(lifeguard.BusyError):
        session.close(cancel=False, timeout=0.1)
    assert session.closed
    assert not run.done()
    session.close()
    assert isinstance(run.exception(LIMIT), lifeguard.CallCancelledError)


def test_a_run_finishes_under_close_without_cancelling(session):
    run = running(session, feed={"steps": 5000})
    session.close(cancel=False)
    assert run.result(LIMIT) == [5000]


def test_aclose(session):
    run = running(session)
    asyncio.run(session.aclose())
    assert session.handle.destroyed
    assert isinstance(run.exception(LIMIT), lifeguard.CallCancelledError)


def test_the_owner_closes_it(graph_path):
    with lifeguard.Scope() as owner:
        session = Session.from_graph_def(graph_path.read_bytes(), owner=owner)
        run = in_thread(session.run, ["take"], {})
        until(lambda: session.handle.leases)
    assert session.handle.destroyed
    assert owner.destroyed
    assert isinstance(run.exception(LIMIT), lifeguard.CallCancelledError)
    with pytest.raises(lifeguard.ClosedError):
        Session.from_graph_def(graph_path.read_bytes(), owner=owner)


def test_threads_get_their_own_errors(session):
    def work(first):
        for number in range(first, first + 200):
            if number % 2:
                with pytest.raises(TensorFlowError, match=rf"\[odd\] \[{number}\]"):
                    session.run(["even"], {"number": number})
            else:
                assert session.run(["even"], {"number": number}) == [number]

    for worker in [in_thread(work, 1000 * index) for index in range(4)]:
        worker.result(LIMIT)
