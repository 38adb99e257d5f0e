"""A slow load obeys Ctrl-C, a deadline and a close, and a failed one names its cause."""

import asyncio
import copy
import sys
import threading
import weakref
from contextlib import nullcontext

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from onnxruntime.capi import _pybind_state as native

import lifeguard
from lifeguard.ort import InferenceSession, Runtime
from lifeguard.ort._runtime import engine
from tests import children
from tests.ort import models
from tests.ort.models import FEED, X
from tests.waiting import LIMIT, in_thread, until

CPU = ["CPUExecutionProvider"]
can_cancel = pytest.mark.skipif(
    not hasattr(onnxruntime.SessionOptions, "set_load_cancellation_flag"),
    reason="this onnxruntime cannot cancel a load",
)


class Pause:
    """Holds each load just before its last native step, and notes how that step ended."""

    def __init__(self, monkeypatch, owner, name):
        self.entered, self.proceed = threading.Event(), threading.Event()
        self.outcomes, self.sessions = [], weakref.WeakSet()
        real = getattr(owner, name)

        def pause(*args):
            if isinstance(args[0], native.InferenceSession):
                self.sessions.add(args[0])
            self.entered.set()
            assert self.proceed.wait(LIMIT)
            try:
                real(*args)
                self.outcomes.append("loaded")
            except Exception as error:
                self.outcomes.append(str(error))
                raise

        monkeypatch.setattr(owner, name, pause)

    def finish(self):
        self.proceed.set()
        until(lambda: self.outcomes and not self.sessions)


@pytest.fixture
def pause(monkeypatch):
    return lambda: Pause(monkeypatch, native.InferenceSession, "initialize_session")


def test_a_deadline_lets_the_caller_go_and_the_session_is_freed(pause):
    paused, options = pause(), onnxruntime.SessionOptions()
    with (
        pytest.raises(lifeguard.DeadlineError, match="the load of 'mine'"),
        lifeguard.deadline(0.3),
    ):
        InferenceSession(models.tiny(), options, name="mine")
    assert paused.entered.wait(LIMIT) and not paused.outcomes
    paused.finish()
    if hasattr(options, "set_load_cancellation_flag"):
        assert "cancel" in paused.outcomes[0].lower()
    InferenceSession(models.tiny(), options).close()  # the caller's options are unharmed


def test_a_load_does_not_begin_after_the_deadline(pause):
    paused = pause()
    with pytest.raises(lifeguard.DeadlineError), lifeguard.deadline(0):
        InferenceSession(models.tiny())
    assert not paused.entered.is_set()


def test_a_close_lets_the_caller_go_and_waits_for_the_load(pause):
    paused, scope = pause(), lifeguard.Scope()
    load = in_thread(InferenceSession, models.tiny(), onnxruntime.SessionOptions(), owner=scope)
    assert paused.entered.wait(LIMIT)
    closing = in_thread(scope.close)
    assert type(load.exception(LIMIT)) is lifeguard.CallCancelledError
    assert not closing.done()
    paused.finish()
    closing.result(LIMIT)


@can_cancel
def test_the_callers_own_flag_still_cancels(pause):
    paused, options = pause(), onnxruntime.SessionOptions()
    load = in_thread(InferenceSession, models.tiny(), options)
    assert paused.entered.wait(LIMIT)
    options.set_load_cancellation_flag(True)
    paused.proceed.set()
    assert "cancel" in str(load.exception(LIMIT)).lower()


def test_a_stopped_set_providers_leaves_the_session_as_it_was(tiny, pause):
    paused = pause()
    with pytest.raises(lifeguard.DeadlineError), lifeguard.deadline(0.3):
        tiny.set_providers(CPU)
    paused.finish()
    assert (tiny.run(None, FEED)[0] == 2 * X).all()


def test_the_load_on_first_use_outlasts_impatient_runs(tiny, pause):
    paused = pause()
    with copy.deepcopy(tiny) as twin:
        for _ in range(2):
            with pytest.raises(lifeguard.DeadlineError):
                twin.run(None, FEED, timeout=0.05)
        patient = [twin.submit(None, FEED) for _ in range(3)]
        paused.proceed.set()
        assert all((run.result(LIMIT)[0] == 2 * X).all() for run in patient)
    assert paused.outcomes == ["loaded"]


def test_a_close_stops_the_load_on_first_use(tiny, pause):
    paused, twin = pause(), copy.deepcopy(tiny)
    run = twin.submit(None, FEED)
    assert paused.entered.wait(LIMIT)
    twin.close()
    assert type(run.exception(LIMIT)) is lifeguard.CallCancelledError
    paused.finish()


@pytest.mark.parametrize("unload", [False, True])
def test_a_runtimes_load(monkeypatch, unload):
    paused = Pause(monkeypatch, engine, "create_session")
    with Runtime(unload=unload) as runtime:
        refs = runtime.handle.refs
        with pytest.raises(lifeguard.DeadlineError, match="the load of"), lifeguard.deadline(0.3):
            runtime.session(models.tiny())
        assert runtime.handle.refs == refs + 1
        paused.proceed.set()
        until(lambda: runtime.handle.refs == refs)


@can_cancel
def test_a_runtimes_load_is_cancelled_in_the_library(monkeypatch):
    with Runtime() as runtime, lifeguard.Scope() as scope:
        with runtime.handle.lease() as env:
            paused = Pause(monkeypatch, env.api, "CreateSessionFromArray")
        load = in_thread(runtime.session, models.tiny(), owner=scope)
        assert paused.entered.wait(LIMIT)
        scope.close(wait=False)
        assert type(load.exception(LIMIT)) is lifeguard.CallCancelledError
        paused.finish()
    assert "cancel" in paused.outcomes[0].lower()


@pytest.mark.slow
@can_cancel
@pytest.mark.parametrize("load", ["InferenceSession", "Runtime().session"])
def test_ctrl_c_during_a_real_load(load):
    """Folding these constants is one step of some seconds. The exit has to wait for it."""
    lines = children.run_clean(
        f"""
        import os, signal, threading, time, warnings
        import numpy as np
        from onnx import helper, numpy_helper
        import lifeguard
        from lifeguard.ort import InferenceSession, Runtime
        from tests.ort import models
        from tests.waiting import in_thread, until

        warnings.simplefilter("ignore", ResourceWarning)
        lifeguard.set_exit_timeout(None)
        count = 100
        model = models.build(
            [helper.make_node("MatMul", [f"t{{i}}", "w"], [f"t{{i + 1}}"]) for i in range(count)],
            [],
            [models.tensor(f"t{{count}}", None)],
            [numpy_helper.from_array(np.eye(1024, dtype="f"), name) for name in ("t0", "w")],
        )

        def loading():
            return any("the load of" in each.name for each in threading.enumerate())

        def interrupt():
            until(loading)
            time.sleep(0.3)  # to be well inside ONNX Runtime
            os.kill(os.getpid(), signal.SIGINT)

        in_thread(interrupt)
        try:
            {load}(model)
        except KeyboardInterrupt:
            print("let go" if loading() else "waited")
        """,
        timeout=200,
    )
    assert lines == ["let go"]


class Labelled(InferenceSession):
    def __init__(self, label):
        super().__init__(models.tiny())
        self.label = label


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_aload(backend):
    anyio = pytest.importorskip("anyio")

    async def main():
        with await Labelled.aload("mine") as session:
            assert (await session.arun(None, FEED))[0].tolist() == (2 * X).tolist()
        with pytest.raises(native.NoSuchFile):
            await InferenceSession.aload("gone.onnx")
        return session.label

    assert anyio.run(main, backend=backend) == "mine"


@pytest.mark.parametrize("when", ["during the load", "after it"])
def test_a_load_whose_task_has_gone_is_closed(pause, when):
    paused, made = pause(), threading.Event()

    class Noted(InferenceSession):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            made.set()

    async def main(scope):
        task = asyncio.create_task(Noted.aload(models.tiny(), owner=scope))
        assert await asyncio.to_thread(paused.entered.wait, LIMIT)  # so the loop is not blocked
        if when == "after it":
            paused.proceed.set()
            assert made.wait(LIMIT)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    with lifeguard.Scope() as scope:  # which would keep a session that was merely dropped
        refs = scope.refs
        asyncio.run(main(scope))
        paused.finish()
        until(lambda: scope.refs == refs)


def test_a_load_does_not_wait_for_its_owners_lock(load):
    with lifeguard.Handle(1, None, lock=lifeguard.Lock()) as owner, lifeguard.deadline(LIMIT):
        with owner.lease():
            session = load(models.tiny(), owner=owner)
        assert (session.submit(None, FEED).result(LIMIT)[0] == 2 * X).all()


def test_a_load_works_when_no_thread_can_start(monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("lifeguard._loading.load.start_dedicated", refuse)
    with InferenceSession(models.tiny()) as session:
        assert (session.run(None, FEED)[0] == 2 * X).all()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (models.LFS_POINTER, "is a Git LFS pointer"),
        (b"", "is empty"),
        (models.layers()[:50_000], "is cut short, at 50000 bytes"),
        (models.tiny()[: models.tiny().rindex(b"B\x04\n\x00")], "is cut short"),
        (b"<!DOCTYPE html><html>", "is a web page"),
        (b"\x14\0\0\0ORTM" + bytes(100), "is cut short or damaged"),
    ],
    ids=["lfs", "empty", "cut", "cut between fields", "html", "ort"],
)
def test_a_damaged_model(load, tmp_path, content, cause):
    path = tmp_path / ("model.ort" if b"ORTM" in content else "model.onnx")
    path.write_bytes(content)
    with pytest.raises(Exception) as stock:
        onnxruntime.InferenceSession(path)
    with pytest.raises(stock.type, match=f"{path.name}' {cause}"):
        load(path)
    with pytest.raises(Exception, match=f"the model {cause}"):
        load(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (models.LFS_POINTER, "is a Git LFS pointer"),
        (bytes(99), "is cut short"),
        (None, "is missing"),
    ],
    ids=["lfs", "cut", "missing"],
)
def test_damaged_external_data(load, tmp_path, content, cause):
    path = models.save_external(models.layers(), tmp_path / "model.onnx")
    (tmp_path / "weights.bin").unlink()
    if content is not None:
        (tmp_path / "weights.bin").write_bytes(content)
    with pytest.raises(Exception, match=rf"weights\.bin', the external data of .* {cause}"):
        load(path)


def test_data_that_the_options_supply_is_not_called_missing(tmp_path):
    path = models.save_external(models.layers().replace(b"Add", b"Bad"), tmp_path / "model.onnx")
    (tmp_path / "weights.bin").unlink()
    options, weights = onnxruntime.SessionOptions(), np.ones(25_000, "f")
    options.add_external_initializers(["w0"], [onnxruntime.OrtValue.ortvalue_from_numpy(weights)])
    with pytest.raises(Exception, match=r"^\[ONNXRuntimeError\].*Bad"):
        InferenceSession(path, options)


def test_text_that_is_not_utf8_does_not_fail_the_load(load):
    model = models.build(
        [helper.make_node("Abs", ["x"], ["y"])],
        [models.tensor("x", ["caf?", 4])],
        [models.tensor("y", None)],
        doc_string="caf?",
    )
    with load(model.replace(b"caf?", b"caf\xe9")) as session:
        assert (session.run(None, FEED)[0] == X).all()
        if isinstance(session, InferenceSession):
            assert session.get_modelmeta().graph_name == "graph"
            with pytest.raises(UnicodeDecodeError):  # as in stock
                session.get_modelmeta().description  # noqa: B018


@pytest.mark.parametrize(("folder", "is_lost"), [("onnxruntime", True), ("a_plugin", False)])
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_whose_build_was_overwritten(tiny, tmp_path, monkeypatch, folder, is_lost):
    (info := tmp_path / "onnxruntime_qnn-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: onnxruntime-qnn\nVersion: 1.0\n")
    (info / "RECORD").write_text(f"{folder}/__init__.py,,\n")
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "__init__.py").touch()
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    wanted = [("QNNExecutionProvider", {}), *CPU]
    for ask in (
        lambda: InferenceSession(models.tiny(), None, wanted),
        lambda: tiny.set_providers(wanted),
    ):
        with pytest.raises(RuntimeError, match="pip uninstall") if is_lost else nullcontext():
            ask()


DENORMALS = """
    import sys
    import numpy as np
    from lifeguard.ort import InferenceSession, Runtime
    import onnxruntime
    from concurrent.futures import ThreadPoolExecutor
    from tests.ort import models

    other = ThreadPoolExecutor(1)
    other.submit(int).result()  # it starts before the mode is set, and so does not inherit it
    model, feed = models.tiny(1e-10), {"x": np.full((1, 4), 1e-30, "f")}
    options, key = onnxruntime.SessionOptions(), "session.set_denormal_as_zero"
    options.add_session_config_entry(key, sys.argv[2])
    with Runtime(threads=1) as runtime:
        if sys.argv[1] == "Runtime":
            session = runtime.session(model, config={key: sys.argv[2]})
        else:
            session = InferenceSession(model, options)
        for [y] in session.run(None, feed), session.submit(None, feed, executor=other).result():
            print(y.view("u4").any())
    least = 5e-324
    print(least + least > 0, other.submit(lambda: least + least > 0).result())
"""


@pytest.mark.parametrize("kind", ["InferenceSession", "Runtime"])
def test_denormals_as_zero_reach_the_caller_and_every_run(kind):
    assert children.run_clean(DENORMALS, kind, "0") == ["True", "True", "True True"]
    assert children.run_clean(DENORMALS, kind, "1") == ["False", "False", "False True"]
