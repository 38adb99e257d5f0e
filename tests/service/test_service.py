"""examples/service.py, on uvicorn alone and on two preloaded gunicorn workers."""

import http.client
import re
import signal
import threading
import time

import psutil
import pytest

from tests.ort import models
from tests.service.servers import serving
from tests.waiting import LIMIT, in_thread, until

FEED = {"x": [[1, 2, 3, 4]]}
DOUBLE = 200, [[[2, 4, 6, 8]]]
TRIPLE = 200, [[[3, 6, 9, 12]]]
FOREVER = {"steps": [2**62]}
MOST_REQUESTS = 20_000  # for one client


def slow(kind):
    return pytest.param(kind, marks=pytest.mark.slow)


def make_folder(parent):
    folder = parent / "models"
    folder.mkdir()
    (folder / "double.onnx").write_bytes(models.tiny(2))
    (folder / "triple.onnx").write_bytes(models.tiny(3))
    (folder / "slow.onnx").write_bytes(models.slow())
    (folder / "corrupt.onnx").write_bytes(b"not a model")
    (folder / "current").write_text("double.onnx\n")
    (parent / "outside.onnx").write_bytes(models.tiny(5))
    return folder


@pytest.fixture(scope="module", params=["uvicorn", slow("gunicorn")])
def shared_server(request, tmp_path_factory):
    with serving(request.param, make_folder(tmp_path_factory.mktemp("service"))) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.disconnect()
    assert "Traceback" not in shared_server.log()


def serve(server, name):
    """Swap through one worker, and return a client for each once they all have the model."""
    clients = server.each_worker()
    assert clients[0].call("PUT", f"/model/{name}") == (204, None)
    until(lambda: all(client.worker()["model"] == name for client in clients))
    return clients


def cpu_share(pid):
    return psutil.Process(pid).cpu_percent(0.2) / 100


def test_every_answer_is_right_throughout_swaps(server):
    workers = serve(server, "double.onnx")
    stop = threading.Event()

    def ask(client, answers):
        for _ in range(MOST_REQUESTS):
            answers.append(client.call("POST", "/run", FEED))
            if stop.is_set():
                return

    clients = [client for _ in range(4 // len(workers)) for client in server.each_worker()]
    answers = [[] for _ in clients]
    asking = [in_thread(ask, *pair) for pair in zip(clients, answers, strict=True)]
    try:
        for _ in range(10):
            for name, expected in ("triple.onnx", TRIPLE), ("double.onnx", DOUBLE):
                for worker in workers:
                    assert worker.call("PUT", f"/model/{name}")[0] == 204
                    assert worker.call("POST", "/run", FEED) == expected
        serve(server, "triple.onnx")
        until(lambda: all(each[-1:] == [TRIPLE] for each in answers))
    finally:
        stop.set()
    for client in asking:
        client.result(LIMIT)
    assert [each for some in answers for each in some if each not in (DOUBLE, TRIPLE)] == []
    until(lambda: all(worker.worker()["loaded"] == 1 for worker in workers))


def test_a_swap_lets_a_run_go_on_with_its_own_version(server):
    worker, *_ = serve(server, "slow.onnx")
    caller = server.connect_to(worker.worker()["pid"])
    caller.send_json("POST", "/run?timeout=20", FOREVER)
    until(lambda: worker.worker()["runs"] == 1)
    assert worker.call("PUT", "/model/double.onnx")[0] == 204
    assert worker.call("POST", "/run", FEED) == DOUBLE
    until(lambda: worker.worker()["loaded"] == 2)
    assert worker.worker()["runs"] == 1
    caller.close()
    until(lambda: worker.worker()["loaded"] == 1)


def test_a_refused_swap_leaves_the_old_model_serving(server):
    worker, *_ = serve(server, "double.onnx")
    status, body = worker.call("PUT", "/model/corrupt.onnx")
    assert status == 500 and "INVALID_PROTOBUF" in body["detail"]
    for name in "missing.onnx", "current", "..", "..%2Foutside.onnx", "%2A.onnx":
        assert worker.call("PUT", f"/model/{name}")[0] == 404
    assert worker.call("POST", "/run", FEED) == DOUBLE
    assert (server.log_path.with_name("models") / "current").read_text() == "double.onnx"
    until(lambda: worker.worker()["loaded"] == 1)


def test_a_bad_name_in_the_file_leaves_the_old_model_serving(server):
    workers = serve(server, "double.onnx")
    server.log_path.with_name("models").joinpath("current").write_text("../outside.onnx")
    server.await_log("keeping the old model: there is no model '../outside.onnx'", len(workers))
    assert [worker.call("POST", "/run", FEED) for worker in workers] == [DOUBLE] * len(workers)


def test_bad_input_is_the_clients_error(server):
    worker, *_ = serve(server, "double.onnx")
    for feed in {}, {"z": [1]}, {"x": [[1, 2]]}, {"x": [["a"] * 4]}, {"x": [[1], []]}, {"x": 1}, []:
        assert worker.call("POST", "/run", feed)[0] == 422, feed
    for timeout in "0", "-1", "nan", "1000":
        assert worker.call("POST", f"/run?timeout={timeout}", FEED)[0] == 422
    assert worker.call("POST", "/run", FEED) == DOUBLE


def test_a_deadline_stops_the_run(server):
    for worker in serve(server, "slow.onnx"):
        assert worker.call("POST", "/run?timeout=0.05", FOREVER) == (
            504,
            {"detail": "the run of 'slow.onnx' passed its deadline"},
        )
        until(lambda worker=worker: worker.worker()["runs"] == 0)
        assert worker.call("POST", "/run", {"steps": [3]}) == (200, [3])


def abandon_a_run(server, worker, path):
    pid = worker.worker()["pid"]
    caller = server.connect_to(pid)
    caller.send_json("POST", path, FOREVER)
    until(lambda: worker.worker()["runs"] == 1)
    caller.close()
    return pid


def test_a_disconnect_frees_the_cpu(server):
    for worker in serve(server, "slow.onnx"):
        began = time.monotonic()
        pid = abandon_a_run(server, worker, "/run?timeout=20")
        until(lambda worker=worker: worker.worker()["runs"] == 0)
        until(lambda pid=pid: cpu_share(pid) < 0.06)
        assert time.monotonic() - began < 20, "it was the deadline that stopped the run"


def test_workers_run_the_sessions_that_were_loaded_at_import(server):
    for worker in server.each_worker():
        for mode in "reload", "reuse":
            assert worker.call("POST", f"/preloaded/{mode}") == (200, (2 * models.X).tolist())


@pytest.mark.parametrize("kind", [slow("uvicorn"), "gunicorn"])
def test_sigterm_under_load_ends_every_worker_in_order(kind, tmp_path):
    def ask(client, answers):
        for _ in range(MOST_REQUESTS):
            try:
                answers.append(client.call("POST", "/run", FEED))
            except (ConnectionError, http.client.NotConnected):
                return

    with serving(kind, make_folder(tmp_path)) as server:
        for worker in server.each_worker():
            for path in "/preloaded/reload", "/preloaded/reuse", "/background":
                assert worker.call("POST", path)[0] == 200
            until(lambda worker=worker: worker.worker()["runs"] == 1)
        clients = server.each_worker() + server.each_worker()
        answers = [[] for _ in clients]
        for client in clients:
            client.auto_open = False  # once the server has gone, its port is not ours
        asking = [in_thread(ask, *pair) for pair in zip(clients, answers, strict=True)]
        until(lambda: all(len(each) >= 3 for each in answers))
        status = server.terminate()
        for client in asking:
            client.result(LIMIT)
        assert not any(map(psutil.pid_exists, server.pids()))

    log = server.log()
    assert status == {"uvicorn": -signal.SIGTERM, "gunicorn": 0}[kind], log
    assert all(each == DOUBLE for some in answers for each in some)
    assert len(server.pids()) == server.worker_count
    for pid in server.pids():
        events = server.events(pid)
        events.remove("CallCancelledError")
        assert events == ["ready", "session", "stream", "device"]
        assert f"Finished server process [{pid}]" in log
    reports = re.findall(r"destroyed \[.*'double.onnx'.*\], abandoned \[\]", log)
    assert len(reports) == server.worker_count
    assert set(re.findall(r"was sent (\w+)", log)) <= {"SIGTERM"}
    assert not re.search("Traceback|exited with code", log)


@pytest.mark.slow
def test_control_a_plain_handler_runs_on_after_a_disconnect(tmp_path):
    with serving("uvicorn", make_folder(tmp_path)) as server:
        [worker] = serve(server, "slow.onnx")
        pid = abandon_a_run(server, worker, "/unwatched")
        until(lambda: cpu_share(pid) >= 0.06)
        assert worker.worker()["runs"] == 1


@pytest.mark.slow
def test_without_ashutdown_the_default_handler_runs_the_destructors(tmp_path):
    with serving("uvicorn", make_folder(tmp_path), WITHOUT_SHUTDOWN="1") as server:
        assert server.terminate() == -signal.SIGTERM
    assert "Application shutdown complete" in server.log()
    assert server.events(server.process.pid) == ["ready", "session", "stream", "device"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["uvicorn", "gunicorn"])
def test_the_example_as_it_is(kind, tmp_path):
    with serving(kind, make_folder(tmp_path), "examples.service:app") as server:
        client = server.connect()
        assert client.call("POST", "/run", FEED) == DOUBLE
        assert client.call("PUT", "/model/triple.onnx")[0] == 204
        assert client.call("POST", "/run", FEED) == TRIPLE
        server.terminate()
    assert "destroyed ['triple.onnx'], abandoned []" in server.log()
