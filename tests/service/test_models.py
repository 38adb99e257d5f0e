"""The example's routes for many models under one budget, on uvicorn."""

import signal
import threading
import time
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.ort import models
from tests.service.servers import serving
from tests.waiting import LIMIT, in_thread, until

FEED = {"x": [[1, 2, 3, 4]]}
FOREVER = {"steps": [2**62]}
ODD_NAME = 'a "b"} 1\\n\n{é.onnx'
BUDGET_MB = 3.5  # each small model is estimated at just over 1


def times(factor):
    return 200, [[[factor * x for x in FEED["x"][0]]]]


def make_folder(parent):
    """It has no file `current`."""
    folder = parent / "models"
    folder.mkdir()
    for factor in range(1, 8):
        (folder / f"{factor}.onnx").write_bytes(models.tiny(factor))
    (folder / ODD_NAME).write_bytes(models.tiny(9))
    (folder / "slow.onnx").write_bytes(models.slow())
    (folder / "large.onnx").write_bytes(models.layers(size=1_000_000))
    (folder / "corrupt.onnx").write_bytes(b"not a model")
    (parent / "outside.onnx").write_bytes(models.tiny(5))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("service"))


@pytest.fixture(scope="module")
def shared_server(folder):
    (folder / "current").write_text("1.onnx\r\n", "utf-8-sig")  # as Notepad saves it
    with serving("uvicorn", folder, MODEL_BUDGET_MB=str(BUDGET_MB)) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.disconnect()
    assert "Traceback" not in shared_server.log()


def run(client, name, feed=FEED, timeout=20):
    return client.call("POST", f"/models/{quote(name, safe='')}/run?timeout={timeout}", feed)


def metrics(client):
    client.request("GET", "/metrics")
    families = text_string_to_metric_families(client.getresponse().read().decode())
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_seven_models_take_turns_in_room_for_three(server):
    def ask(client, start):
        for turn in range(start, start + 21):
            factor = turn % 7 + 1
            assert run(client, f"{factor}.onnx") == times(factor)
            assert metrics(client)["models_used_bytes",] <= BUDGET_MB * 2**20

    before = metrics(server.connect())
    for client in [in_thread(ask, server.connect(), start) for start in range(4)]:
        client.result(LIMIT)
    after = metrics(server.connect())

    def rise(name):
        return after[f"models_{name}_total",] - before[f"models_{name}_total",]

    assert rise("hits") + rise("misses") == 4 * 21
    assert rise("loads") >= rise("evictions") >= 4
    assert after["models_budget_bytes",] == BUDGET_MB * 2**20 and after["models_waiting",] == 0


def test_no_request_fails_during_reloads(server, folder):
    def ask(client):
        while not stop.is_set():
            assert run(client, "changing.onnx") in (times(2), times(3))

    def publish(content):
        (folder / "draft").write_bytes(content)
        (folder / "draft").replace(folder / "changing.onnx")
        return admin.call("POST", "/models/changing.onnx/reload")

    stop, admin = threading.Event(), server.connect()
    assert publish(models.tiny(2)) == (204, None)
    clients = [in_thread(ask, server.connect()) for _ in range(3)]
    try:
        for factor in (2, 3) * 5:
            assert publish(models.tiny(factor)) == (204, None)
            assert run(admin, "changing.onnx") == times(factor)
        status, body = publish(b"not a model")
        assert status == 500 and "keeping the old model" in body["detail"]
        assert run(admin, "changing.onnx") == times(3)
    finally:
        stop.set()
    for client in clients:
        client.result(LIMIT)


def test_a_name_selects_from_the_folder_and_is_never_a_path(server, folder):
    client = server.connect()
    assert "1.onnx" in client.call("GET", "/models")[1]
    for name in "missing.onnx", "..", "../outside.onnx", str(folder / "1.onnx"), "*.onnx", "\0":
        assert run(client, name)[0] == 404
        assert client.call("POST", f"/models/{quote(name, safe='')}/reload")[0] == 404


def test_a_name_stays_text_in_the_metrics(server):
    client = server.connect()
    assert run(client, ODD_NAME) == times(9)
    assert metrics(client)["model_bytes", ODD_NAME, "ready"] > 2**20


def test_errors_say_whose_fault_they_are(server):
    client = server.connect()
    assert run(client, "1.onnx", {"z": [1]})[0] == 422
    assert run(client, "1.onnx", timeout=0)[0] == 422
    assert run(client, "corrupt.onnx")[0] == 500
    assert metrics(client)["model_load_failures", "corrupt.onnx"] == 1
    status, body = run(client, "large.onnx")
    assert status == 500 and "over the budget" in body["detail"]


def test_a_deadline_stops_the_run_and_the_model_goes_on_serving(server):
    client = server.connect()
    assert run(client, "slow.onnx", {"steps": [3]}) == (200, [3])
    assert run(client, "slow.onnx", FOREVER, timeout=0.05)[0] == 504
    until(lambda: client.worker()["runs"] == 0)
    assert run(client, "slow.onnx", {"steps": [3]}) == (200, [3])


def test_a_disconnect_stops_the_run_and_ends_its_lease(server):
    client, caller = server.connect(), server.connect()
    caller.send_json("POST", "/models/slow.onnx/run?timeout=20", FOREVER)
    until(lambda: client.worker()["runs"] == 1)
    assert metrics(client)["model_leases", "slow.onnx", "ready"] == 1
    assert 0 < metrics(client)["model_busy_seconds", "slow.onnx", "ready"] < LIMIT
    caller.close()
    began = time.monotonic()
    until(lambda: client.worker()["runs"] == 0)
    until(lambda: metrics(client)["model_leases", "slow.onnx", "ready"] == 0)
    until(lambda: metrics(client)["model_busy_seconds", "slow.onnx", "ready"] == 0)
    assert time.monotonic() - began < 15, "it was the deadline that stopped the run"


def test_sigterm_lets_a_request_end_and_abandons_nothing(tmp_path):
    with serving("uvicorn", make_folder(tmp_path), "examples.service:app") as server:
        client, caller = server.connect(), server.connect()
        assert client.call("POST", "/run", FEED)[0] == 404
        assert client.call("PUT", "/model/2.onnx")[0] == 204
        assert client.call("POST", "/run", FEED) == times(2)
        assert run(client, "slow.onnx", {"steps": [3]}) == (200, [3])
        caller.send_json("POST", "/models/slow.onnx/run?timeout=0.5", FOREVER)
        until(lambda: metrics(client)["models_hits_total",] == 1)
        assert server.terminate() == -signal.SIGTERM
        assert caller.receive()[0] == 504
    assert "destroyed ['2.onnx'], abandoned []" in server.log()
    assert "Traceback" not in server.log()
