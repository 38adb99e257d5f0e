"""Slow loads, damaged models, and memory after close."""

import shutil
import threading

import numpy as np
import pytest

import lifeguard
from tests import children
from tests.ort.models import LFS_POINTER
from tests.waiting import LIMIT, in_thread, until

pytest.importorskip("google.protobuf")

from lifeguard.tf import Session, TensorFlowError, _api

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("stop", ["deadline", "close"])
def test_the_caller_is_let_go_and_the_session_deleted_when_it_arrives(
    graph_path, monkeypatch, stop
):
    api, entered, proceed, deleted = _api.load(), threading.Event(), threading.Event(), []
    new, delete = api.TF_NewSession, api.TF_DeleteSession

    def paused(*args):
        entered.set()
        assert proceed.wait(LIMIT)
        return new(*args)

    def load():
        with request:
            Session.from_graph_def(graph_path.read_bytes(), owner=scope)

    monkeypatch.setattr(api, "TF_NewSession", paused)
    monkeypatch.setattr(api, "TF_DeleteSession", lambda *args: deleted.append(delete(*args)))
    with lifeguard.Scope() as scope:
        request = lifeguard.deadline(None)
        loading = in_thread(load)
        assert entered.wait(LIMIT)
        if stop == "close":
            scope.close(wait=False)
        else:
            request.cancel()
        assert type(loading.exception(LIMIT)) is lifeguard.CallCancelledError
        proceed.set()
        until(lambda: deleted)
    assert len(deleted) == 1


@pytest.mark.parametrize(
    "name", ["saved_model.pb", "variables/variables.index", "variables/variables.data-*"]
)
@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (LFS_POINTER, "Git LFS pointer"), (None, "is cut short")],
    ids=["empty", "lfs", "cut"],
)
def test_a_damaged_saved_model(saved_model, tmp_path, name, content, cause):
    [path] = shutil.copytree(saved_model, tmp_path / "model").glob(name)
    path.write_bytes(path.read_bytes()[:100] if content is None else content)
    with pytest.raises(TensorFlowError, match=cause) as caught:
        Session.from_saved_model(tmp_path / "model")
    assert str(caught.value).endswith(caught.value.message) and cause not in caught.value.message


def test_a_damaged_graph_def(graph_path):
    cut = graph_path.read_bytes()[:101]
    for data, cause in (b"", "is empty"), (LFS_POINTER, "LFS"), (cut, "cut short"):
        with pytest.raises(TensorFlowError, match=cause):
            Session.from_graph_def(data)


def test_a_keras_model_has_to_be_exported(folder):
    def run(name):
        with Session.from_saved_model(folder / name) as session:
            return session.run(None, {session.input_names[0]: np.ones((1, 8), "f")})

    assert run("keras exported")[0].shape == (1, 3)
    with pytest.raises(TensorFlowError, match=r"Keras 3.*model\.export"):
        run("keras saved")


def test_memory_comes_back(folder):
    lines = children.run_clean(
        """
        import sys
        import psutil
        from lifeguard.tf import Session

        def cycle(name, feed):
            with Session.from_saved_model(f"{sys.argv[1]}/{name}") as session:
                session.run(None, dict.fromkeys(session.input_names, feed))
            return psutil.Process().memory_info().rss >> 20

        bytearray(30 << 20)  # raises the size up to which glibc keeps what is freed
        start = cycle("keras exported", [[0] * 8])
        for _ in range(3):
            print(cycle("large", 0) - start)
        """,
        folder,
        env=children.UNPOISONED,
    )
    assert max(map(int, lines)) <= 10, lines


def test_the_exit_waits_for_a_load_that_outlasts_its_timeout(graph_path):
    code = """
        import contextlib, pathlib, sys, threading, time
        import lifeguard
        from lifeguard.tf import Session, _api
        from tests.waiting import until

        def paused(*args):
            request.cancel()
            until(lifeguard.exiting)
            time.sleep(0.5)  # well past the exit's timeout
            session = new(*args)
            print("ended", flush=True)
            return session

        api = _api.load()
        new, api.TF_NewSession = api.TF_NewSession, paused
        lifeguard.set_exit_timeout(0)
        with contextlib.suppress(lifeguard.CallCancelledError), lifeguard.deadline(None) as request:
            Session.from_graph_def(pathlib.Path(sys.argv[1]).read_bytes())
    """
    result = children.run(code, graph_path)
    assert (result.returncode, result.stdout) == (0, "ended\n"), result.stderr
