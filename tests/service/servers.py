"""Real servers in child processes, on a free port of 127.0.0.1."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys

import psutil

from tests.children import POISON, ROOT
from tests.waiting import LIMIT, until

HOST = "127.0.0.1"
INSTRUMENTED = "tests.service.instrumented:app"
OPTIONS = {
    "uvicorn": ["--host", HOST, "--port", "0", "--no-access-log", "--timeout-keep-alive", "300"],
    "gunicorn": [
        *("--bind", f"{HOST}:0", "--keep-alive", "300", "--no-control-socket"),
        *("--preload", "--workers", "2", "--worker-class", "uvicorn_worker.UvicornWorker"),
    ],
}


class Client(http.client.HTTPConnection):
    """One connection, and so one worker."""

    def send_json(self, method, path, body=None):
        payload = None if body is None else json.dumps(body)
        self.request(method, path, payload, {"Content-Type": "application/json"})

    def receive(self):
        response = self.getresponse()
        return response.status, json.loads(response.read() or "null")

    def call(self, method, path, body=None):
        self.send_json(method, path, body)
        return self.receive()

    def worker(self):
        return self.call("GET", "/worker")[1]


class Server:
    def __init__(self, kind, process, log_path):
        self.worker_count = 2 if kind == "gunicorn" else 1
        self.process = process
        self.log_path = log_path
        self.clients = []

    def log(self):
        return self.log_path.read_text()

    def await_log(self, pattern, count=1):
        def found():
            ended = self.process.poll() is not None
            seen = len(re.findall(pattern, self.log())) >= count
            assert seen or not ended, self.log()
            return seen

        until(found)
        return re.findall(pattern, self.log())

    def events(self, pid):
        return re.findall(rf"event {pid} (\w+)", self.log())

    def connect(self):
        [port, *_] = self.await_log(rf"http://{re.escape(HOST)}:(\d+)")
        client = Client(HOST, int(port), timeout=LIMIT)
        self.clients.append(client)
        return client

    def connect_to(self, pid):
        """Workers compete to accept, so the others are paused until this one has."""
        others = set(self.pids()) - {pid}
        try:
            for other in others:
                os.kill(other, signal.SIGSTOP)
            until(lambda: all(psutil.Process(other).status() == "stopped" for other in others))
            client = self.connect()
            assert client.worker()["pid"] == pid
        finally:
            for other in others:
                os.kill(other, signal.SIGCONT)
        return client

    def pids(self):
        return [int(pid) for pid in re.findall(r"event (\d+) ready", self.log())]

    def each_worker(self):
        return [self.connect_to(pid) for pid in self.pids()]

    def disconnect(self):
        while self.clients:
            self.clients.pop().close()

    def terminate(self):
        self.process.terminate()
        return self.process.wait(LIMIT)


@contextlib.contextmanager
def serving(kind, folder, app=INSTRUMENTED, **environment):
    log_path = folder.with_name("log")
    with (
        log_path.open("a") as log,
        subprocess.Popen(
            [sys.executable, "-m", kind, *OPTIONS[kind], app],
            cwd=ROOT,
            env={**os.environ, **POISON, "MODEL_DIR": str(folder), **environment},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        server = Server(kind, process, log_path)
        try:
            psutil.Process(process.pid).rlimit(psutil.RLIMIT_CORE, (0, 0))
            server.await_log("Application startup complete", server.worker_count)
            yield server
        finally:
            server.disconnect()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
