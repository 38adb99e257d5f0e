"""The example with each model in a process of its own."""

import json
import platform
import signal

import psutil
import pytest
from onnx import TensorProto, helper

from tests.isolation.processes import is_gone
from tests.isolation.test_libraries import division
from tests.ort import models
from tests.service.servers import serving
from tests.waiting import until

pytestmark = pytest.mark.slow

APP = "examples.service:app"
FEED = {"x": [[1, 2, 3, 4]]}


def one_long_kernel():
    """Its input is the shape of an image, and a large one takes many minutes to pool."""
    nodes = [
        helper.make_node("ConstantOfShape", ["shape"], ["x"]),
        helper.make_node("LpPool", ["x"], ["y"], kernel_shape=[512, 512], p=3),
    ]
    shape = models.tensor("shape", [4], TensorProto.INT64)
    return models.build(nodes, [shape], [models.tensor("y", None)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("isolated") / "models").mkdir()
    for name, model in {
        "tiny": models.tiny(),
        "div": division(),
        "stuck": one_long_kernel(),
        "wide": models.wide(),
        "large": models.layers(size=100_000),
        "slow": models.slow(),
    }.items():
        (folder / f"{name}.onnx").write_bytes(model)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving("uvicorn", folder, APP, MODEL_ISOLATE_MB="200") as server:
        yield server


def run(server, name, feed, timeout=20):
    return server.connect().call("POST", f"/models/{name}.onnx/run?timeout={timeout}", feed)


def stream(server, name, feeds, timeout=20):
    client = server.connect()
    client.send_json("POST", f"/models/{name}.onnx/stream?timeout={timeout}", feeds)
    return client.getresponse()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps on this")
def test_a_crash_fails_one_request(server):
    assert run(server, "div", {"a": [-(2**63)], "b": [-1]})[0] == 500
    assert "SIGFPE in arun()" in server.log()
    assert run(server, "div", {"a": [6], "b": [3]}) == (200, [[2]])


def test_a_stuck_kernel_gives_504_and_the_model_comes_back(server):
    quick = {"shape": [1, 1, 512, 512]}
    assert run(server, "stuck", quick)[0] == 200
    assert run(server, "stuck", {"shape": [1, 1, 1024, 1024]}, timeout=0.2)[0] == 504
    assert run(server, "stuck", quick)[0] == 200


def test_a_run_that_needs_too_much_memory_fails_alone(server):
    assert run(server, "wide", {"x": [0], "n": [400 << 18]})[0] == 500
    assert run(server, "wide", {"x": [0], "n": [1]}) == (200, [[0]])


def test_a_stream_has_a_line_for_each_feed_and_ends_with_its_error(server):
    first, second, last = map(json.loads, stream(server, "tiny", [FEED, FEED, {"z": [1]}]))
    assert first == second == [[[2, 4, 6, 8]]] and last["status"] == 422
    assert stream(server, "tiny", [{"z": [1]}]).status == 422


def test_a_reader_that_stalls_frees_the_model_at_its_deadline(server):
    assert run(server, "large", {"x": [0]})[0] == 200
    stalled = stream(server, "large", [{"x": [0]}] * 10_000, timeout=3)
    assert stalled.status == 200
    assert run(server, "large", {"x": [0]})[0] == 200


def test_sigterm_ends_a_stream_and_every_process(folder):
    (folder.with_name("log")).write_text("")
    with serving("uvicorn", folder, APP, MODEL_ISOLATE_MB="200") as server:
        response = stream(server, "slow", [{"steps": [1]}, {"steps": [2**62]}])
        assert json.loads(response.readline()) == [1]
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert server.terminate() == -signal.SIGTERM
        assert json.loads(response.readline()) == {
            "status": 503,
            "detail": "the server is stopping",
        }
    until(lambda: all(is_gone(process.pid) for process in family))
    assert len(family) == 2 and "abandoned []" in server.log()
