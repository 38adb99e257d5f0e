"""A session that loads again gets the model and the providers that it had, or says why not."""

import copy
import os
import pickle
import shutil
import textwrap

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from lifeguard.ort import InferenceSession
from lifeguard.ort._dropin.options import Options
from lifeguard.ort._dropin.recipe import Recipe
from lifeguard.ort._model import identity
from tests import children
from tests.ort import models
from tests.ort.models import ZERO
from tests.ort.test_fork import SETUP

CPU, GPU = "CPUExecutionProvider", "CUDAExecutionProvider"


def value(session):
    return session.run(None, ZERO)[0][0]


def switched(session):
    session.set_providers([CPU])
    return session.share()


def pickled(session):
    return pickle.loads(pickle.dumps(session))


@pytest.fixture(params=[switched, pickled, copy.deepcopy])
def reloaded(request):
    def reloaded(session):
        with request.param(session) as twin:
            return value(twin)

    return reloaded


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(identity, "_SMALL", 50_000)
        monkeypatch.setattr(identity, "_PIECES", 2)


def write(path, number, external=False):
    path.parent.mkdir(exist_ok=True)
    if external:
        return models.save_external(models.layers(value=number), path)
    path.write_bytes(models.layers(value=number))
    return path


@pytest.mark.usefixtures("size")
@pytest.mark.parametrize("changed", ["model.onnx", "weights.bin"])
def test_a_rewritten_file_is_refused_though_its_size_and_time_are_kept(tmp_path, reloaded, changed):
    external = changed == "weights.bin"
    with InferenceSession(write(tmp_path / "model.onnx", 1, external)) as session:
        status = os.stat(tmp_path / changed)
        with open(tmp_path / changed, "r+b") as file:
            file.seek(status.st_size // 2)
            file.write(b"four")
        os.utime(tmp_path / changed, ns=(status.st_atime_ns, status.st_mtime_ns))
        with pytest.raises(RuntimeError, match=f"{changed}' has changed"):
            reloaded(session)
        assert value(session) == 1


@pytest.mark.usefixtures("size")
def test_a_pickle_accepts_a_copy_of_the_file_and_nothing_else(tmp_path):
    path = write(tmp_path / "model.onnx", 1)
    with InferenceSession(path) as session:
        data = pickle.dumps(session)
    os.replace(shutil.copy(path, tmp_path / "copy"), path)
    with pickle.loads(data) as twin:
        assert value(twin) == 1
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, (0, 0))
    with pickle.loads(data) as twin, pytest.raises(RuntimeError, match="has changed"):
        value(twin)


@pytest.mark.skipif(os.name == "nt", reason="there a hash is never remembered")
def test_a_remembered_hash_serves_only_until_the_file_is_touched(tmp_path, monkeypatch):
    path = str(write(tmp_path / "model.onnx", 1))
    monkeypatch.setattr(identity, "_TICK", -1)
    first, hits = identity.Fingerprint.take(path), identity._hashes.cache_info().hits
    assert first.matches(path) and identity._hashes.cache_info().hits == hits + 1
    before = os.stat(path)
    while os.stat(path).st_ctime_ns == before.st_ctime_ns:
        write(tmp_path / "model.onnx", 5)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not first.matches(path)


def test_the_files_of_a_compiled_model_and_of_custom_operators_are_noted(tmp_path):
    node = helper.make_node("EPContext", [], ["y"], embed_mode=0, ep_cache_context="graph.bin")
    (tmp_path / "model.onnx").write_bytes(models.build([node], [], []))
    paths = [str(tmp_path / name) for name in ("model.onnx", "graph.bin", "operators.so")]
    (tmp_path / "graph.bin").write_bytes(b"compiled")
    (tmp_path / "operators.so").write_bytes(b"code")
    options = Options({}, [("register_custom_ops_library", (paths[2],), {})])
    assert list(Recipe(paths[0], options, None, None, {}).identified().files) == paths


def test_only_the_first_load_saves_the_optimized_model(tmp_path, reloaded):
    options, saved = onnxruntime.SessionOptions(), tmp_path / "optimized.onnx"
    options.optimized_model_filepath, options.log_severity_level = str(saved), 3
    with InferenceSession(models.layers(), options) as session:
        saved.unlink()
        assert reloaded(session) == 1 and not saved.exists()


def test_the_working_directory_does_not_matter(tmp_path, reloaded, monkeypatch):
    write(tmp_path / "first" / "model.onnx", 1, external=True)
    write(tmp_path / "second" / "model.onnx", 5, external=True)
    monkeypatch.chdir(tmp_path / "first")
    with (
        InferenceSession("model.onnx") as from_path,
        InferenceSession((tmp_path / "first" / "model.onnx").read_bytes()) as from_bytes,
    ):
        monkeypatch.chdir(tmp_path / "second")
        assert reloaded(from_path) == 1
        if onnxruntime.__version__.startswith("1.20."):
            with pytest.raises(RuntimeError, match="another working directory"):
                reloaded(from_bytes)
        else:
            assert reloaded(from_bytes) == 1


def test_later_changes_to_the_options_do_not_matter(reloaded):
    options = onnxruntime.SessionOptions()
    with InferenceSession(models.layers(), options) as session:
        weights = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(25_000, "f"))
        options.add_initializer("w0", weights)
        assert reloaded(session) == 1


@pytest.mark.parametrize("again", [switched, copy.deepcopy])
def test_weights_in_memory_that_has_been_reused_are_refused(tmp_path, again):
    weights, options = np.full(25_000, 3, "f"), onnxruntime.SessionOptions()
    options.add_external_initializers(["w0"], [onnxruntime.OrtValue.ortvalue_from_numpy(weights)])
    with InferenceSession(write(tmp_path / "model.onnx", 1, external=True), options) as session:
        with again(session) as twin:
            assert value(twin) == 3
        weights[:] = 5
        with pytest.raises(RuntimeError, match="initializers"), again(session) as twin:
            value(twin)


def test_a_format_after_the_latest_is_refused(tiny_path):
    with InferenceSession(tiny_path) as session:
        data = pickle.dumps(session, protocol=4)
    with pytest.raises(pickle.UnpicklingError, match=r"format 3, .* up to format 2"):
        pickle.loads(data.replace(b"version\x94K\x02", b"version\x94K\x03"))


@pytest.fixture
def gpu(monkeypatch):
    """A provider that starts until `working` is emptied, and is then dropped, as CUDA can be."""
    create, working = onnxruntime.InferenceSession._create_inference_session, [GPU]

    def mock(self, providers, *_):
        create(self, [CPU], None)
        if GPU in str(providers):
            self._providers = [*working, CPU]

    monkeypatch.setattr(onnxruntime.InferenceSession, "_create_inference_session", mock)
    return working


@pytest.mark.parametrize("again", [pickled, copy.deepcopy])
def test_losing_the_accelerator_is_logged_or_refused(gpu, again, caplog):
    with InferenceSession(models.layers(), providers=[GPU]) as session:
        with again(session) as twin:
            assert twin.get_providers() == [GPU, CPU] and not caplog.text
        gpu.clear()
        with again(session) as twin:
            assert value(twin) == 1 and f"{GPU}, which did not start" in caplog.text
        session.disable_fallback()
        with again(session) as twin:
            with pytest.raises(RuntimeError, match=f"{GPU}.*fallback is disabled"):
                value(twin)
            twin.set_providers([CPU])
            assert value(twin) == 1
        with pytest.raises(RuntimeError, match="fallback is disabled"):
            session.set_providers([GPU])


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("key", ["user_compute_stream", "gpu_external_free", "trt_onnx_bytestream"])
def test_addresses_stay_in_their_process(key):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(f"ep.cuda.{key}", "94811234567890")
    for arguments in [
        (None, [(GPU, {key: 94811234567890})]),
        (None, [GPU], [{key: "94811234567890"}]),
        (options,),
    ]:
        with InferenceSession(models.layers(), *arguments) as session:
            with pytest.raises(pickle.PicklingError, match=key):
                pickle.dumps(session)
            copy.deepcopy(session).close()
    harmless = {key: 0, "gpu_mem_limit": 2**40, "has_user_compute_stream": 1}
    with InferenceSession(models.layers(), providers=[(GPU, harmless)]) as session:
        pickled(session).close()


def test_a_forked_child_refuses_parallel_runs_on_the_global_pool(slow_path):
    body = """
        onnxruntime.set_global_thread_pool_sizes(2, 2)
        options = with_threads(0)
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
        options.use_per_session_threads, options.inter_op_num_threads = False, 1
        session = InferenceSession(path, options)
        in_child(lambda: (print(refusal(session.run, None, three), flush=True), os._exit(0)))
    """
    if not hasattr(onnxruntime, "set_global_thread_pool_sizes"):
        pytest.skip("this onnxruntime has no global pool")
    result = children.run(SETUP + textwrap.dedent(body), slow_path)
    assert result.stdout.splitlines() == ["ForkedError", "status 0"], result.stderr


def test_in_a_forked_child(slow_path):
    body = """
        from tests.ort import models
        from pathlib import Path

        options = with_threads(2)
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
        options.inter_op_num_threads = 2
        parallel = InferenceSession(path, options)
        reused = InferenceSession(path, options, after_fork="reuse")
        without_bytes = InferenceSession(Path(path).read_bytes())
        without_bytes._model_bytes = None
        sessions = parallel, reused, without_bytes
        in_child(lambda: print([refusal(session.run, None, three) for session in sessions]))

        other = models.save_external(models.layers(), Path(path).with_name("other.onnx"))
        external = InferenceSession(other)
        models.save_external(models.layers(value=5), other)
        in_child(lambda: print(refusal(external.run, None, models.ZERO)))
    """
    lines = children.run_clean(SETUP + textwrap.dedent(body), slow_path)
    assert lines == ["[None, 'ForkedError', None]", "status 0", "ForkedError", "status 0"]
