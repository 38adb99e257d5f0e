import copy
import pickle

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi._pybind_state import NoSuchFile

import lifeguard
from lifeguard.ort import InferenceSession
from tests import children
from tests.ort import models
from tests.ort.models import FEED, X
from tests.ort.runs import with_threads

CPU = ["CPUExecutionProvider"]


def round_trip(session):
    return pickle.loads(pickle.dumps(session))


def test_the_model_providers_and_options_are_carried(tiny_path, monkeypatch):
    options = with_threads(3)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("anything.at.all", "yes")
    options.add_free_dimension_override_by_name("n", 1)
    monkeypatch.chdir(tiny_path.parent)
    with InferenceSession(tiny_path.name, options, [(CPU[0], {})], name="mine") as session:
        session.label = "kept"
        session.disable_fallback()
        options.add_free_dimension_override_by_name("n", 5)  # too late to count
        monkeypatch.chdir("/")
        data = pickle.dumps(session)
    with pickle.loads(data) as twin:
        assert twin.get_inputs()[0].shape == [1, 4]
        assert (twin.label, twin.handle.name, twin._enable_fallback) == ("kept", "mine", False)
        assert twin.get_providers() == CPU
        loaded = twin._sess.session_options
        assert loaded.intra_op_num_threads == 3
        assert loaded.graph_optimization_level == options.graph_optimization_level
        assert loaded.get_session_config_entry("anything.at.all") == "yes"
        np.testing.assert_array_equal(twin.run(None, FEED)[0], 2 * X)


def test_the_providers_are_the_latest_ones(tiny):
    others = [name for name in onnxruntime.get_available_providers() if name not in CPU]
    if not others:
        pytest.skip("this onnxruntime has one provider")
    tiny.set_providers([others[0], *CPU])
    with round_trip(tiny) as twin:
        assert twin.get_providers() == [others[0], *CPU]


def test_a_deep_copy_is_independent(tiny):
    with copy.deepcopy(tiny) as twin:
        assert twin._sess is not tiny._sess
        tiny.close()
        np.testing.assert_array_equal(twin.run(None, FEED)[0], 2 * X)


def test_a_missing_model_is_reported_on_first_use(tiny_path):
    with InferenceSession(tiny_path) as session, round_trip(session) as twin:
        tiny_path.unlink()
        with pytest.raises(NoSuchFile, match=r"tiny\.onnx"):
            twin.run(None, FEED)
        tiny_path.write_bytes(models.tiny())
        np.testing.assert_array_equal(twin.run(None, FEED)[0], 2 * X)


def test_options_that_hold_memory_are_named():
    options = onnxruntime.SessionOptions()
    options.add_initializer("factor", onnxruntime.OrtValue.ortvalue_from_numpy(np.array(5, "f")))
    with (
        InferenceSession(models.tiny(), options) as session,
        pytest.raises(pickle.PicklingError, match=r"add_initializer\('factor'\)"),
    ):
        pickle.dumps(session)


def test_options_from_before_the_import_work_but_do_not_pickle(tiny_path):
    [threads, message] = children.run_clean(
        """
        import pickle, sys, onnxruntime
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 3
        from lifeguard.ort import InferenceSession
        session = InferenceSession(sys.argv[1], options)
        print(session.get_session_options().intra_op_num_threads)
        try:
            pickle.dumps(session)
        except pickle.PicklingError as error:
            print(error)
        """,
        tiny_path,
    )
    assert threads == "3"
    assert "made before lifeguard.ort was imported" in message


def test_every_protocol_carries_the_enums_in_the_options(tiny_path):
    lines = children.run_clean(
        """
        import pickle, sys
        from lifeguard.ort import InferenceSession
        import onnxruntime
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
        session = InferenceSession(sys.argv[1], options)
        for protocol in range(6):
            loaded = pickle.loads(pickle.dumps(session, protocol)).get_session_options()
            print(loaded.graph_optimization_level.name, loaded.execution_mode.name)
        """,
        tiny_path,
    )
    assert lines == ["ORT_ENABLE_BASIC ORT_PARALLEL"] * 6


def test_a_closed_session_does_not_pickle(tiny):
    tiny.close()
    with pytest.raises(lifeguard.ClosedError, match="tiny"):
        pickle.dumps(tiny)


def test_a_session_with_no_files_is_pickled_in_format_2(tiny):
    assert pickle.dumps(tiny, protocol=4).count(b"version\x94K\x02") == 1


def test_a_pickle_that_lacks_a_field_is_refused(tiny):
    data = pickle.dumps(tiny, protocol=4)
    with pytest.raises(pickle.UnpicklingError, match="lacks 'files', which format 2 requires"):
        pickle.loads(data.replace(b"files", b"piles"))


class Scaler(InferenceSession):
    def __init__(self, factor):
        super().__init__(models.tiny(factor))
        self.factor = factor

    def __getstate__(self):
        return self.factor + 1

    def __setstate__(self, factor):
        self.__init__(factor)


def test_a_subclass_pickles_its_own_way():
    with Scaler(4) as session, round_trip(session) as twin:
        np.testing.assert_array_equal(twin.run(None, FEED)[0], 5 * X)


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_process_pools(tiny_path, method):
    lines = children.run_clean(
        """
        import multiprocessing, sys, warnings
        from concurrent.futures import ProcessPoolExecutor
        import numpy as np
        from lifeguard.ort import InferenceSession
        from tests.ort.runs import with_threads

        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        session = InferenceSession(sys.argv[1], with_threads(2))
        feeds = [{"x": np.full((1, 4), value, np.float32)} for value in range(6)]
        with ProcessPoolExecutor(2, multiprocessing.get_context(sys.argv[2])) as pool:
            print([int(y[0, 0]) for [y] in pool.map(session.run, [None] * 6, feeds)])
            workers = multiprocessing.active_children()
        print({worker.exitcode for worker in workers})
        """,
        tiny_path,
        method,
    )
    assert lines == ["[0, 2, 4, 6, 8, 10]", "{0}"]


@pytest.mark.slow
def test_a_dask_cluster_through_a_workers_restart(tiny_path):
    pytest.importorskip("distributed")
    result = children.run(
        """
        import os, sys
        import numpy as np
        from distributed import Client, LocalCluster
        from lifeguard.ort import InferenceSession
        from tests.ort.runs import with_threads

        def predict(value, session):
            [y] = session.run(None, {"x": np.full((1, 4), value, np.float32)}, timeout=60)
            return int(y[0, 0]), os.getpid()

        def spread(session):
            results = client.gather([
                client.submit(predict, value, session, workers=[value % 2], pure=False)
                for value in range(6)
            ])
            print([answer for answer, _ in results])
            return {pid for _, pid in results}

        session = InferenceSession(sys.argv[1], with_threads(2))
        with (
            LocalCluster(
                n_workers=2,
                threads_per_worker=2,
                processes=True,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                worker_dashboard_address="127.0.0.1:0",
                local_directory=os.path.dirname(sys.argv[1]),
            ) as cluster,
            Client(cluster) as client,
        ):
            client.amm.stop()  # or every 2 s it drops spare copies, and the restart loses the last
            [scattered] = client.scatter([session], broadcast=True)
            before = spread(scattered)
            client.restart_workers([0])
            client.wait_for_workers(2)
            after = spread(scattered)
            assert spread(session) == after
            print(len(before), len(after), len(before & after))
        """,
        tiny_path,
        timeout=180,
    )
    assert result.stdout.splitlines() == ["[0, 2, 4, 6, 8, 10]"] * 3 + ["2 2 1"], result.stderr
    assert result.returncode == 0
    assert "signal" not in result.stderr
