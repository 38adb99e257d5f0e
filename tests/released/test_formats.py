"""What the release stored still opens, and what reads its JSON can read today's."""

import pickle

import numpy as np
import pytest

from lifeguard.ort import InferenceSession
from tests.ort import models
from tests.ort.models import FEED, X
from tests.released import programs
from tests.released.record import STORED, stored


def pickled(name):
    data = (STORED / f"session_{name}.pickle").read_bytes()
    assert b"lifeguard.ort._reference" in data
    return data


def test_a_plain_session():
    with pickle.loads(pickled("plain")) as session:
        assert type(session) is InferenceSession
        np.testing.assert_array_equal(session.run(None, FEED)[0], 2 * X)


def test_a_session_keeps_its_options_name_and_attributes_and_pickles_again():
    with pickle.loads(pickled("configured")) as old, pickle.loads(pickle.dumps(old)) as new:
        for session in old, new:
            np.testing.assert_array_equal(session.run(None, FEED)[0], 3 * X)
            assert (session.label, session.handle.name) == ("kept", "mine")
            assert not session._enable_fallback
            assert session.get_providers() == ["CPUExecutionProvider"]
            assert session.get_inputs()[0].shape == [1, 4]
            options = session.get_session_options()
            assert options.intra_op_num_threads == 3
            assert options.graph_optimization_level.name == "ORT_ENABLE_BASIC"
            assert options.get_session_config_entry("anything.at.all") == "yes"


def test_a_session_that_names_its_file(tmp_path):
    (tmp_path / "tiny.onnx").write_bytes(models.tiny(5))
    data = pickled("file").replace(b"/FOLDER", str(tmp_path).encode("raw-unicode-escape"))
    with pickle.loads(data) as session:
        np.testing.assert_array_equal(session.run(None, FEED)[0], 5 * X)


def without_additions(now, was):
    """`now`, less the fields that `was` does not have."""
    if isinstance(now, dict) and isinstance(was, dict):
        return {key: without_additions(now[key], was[key]) for key in now if key in was}
    if isinstance(now, list) and isinstance(was, list) and len(now) == len(was):
        return list(map(without_additions, now, was))
    return now


@pytest.mark.parametrize("name", programs.COMMANDS)
def test_json_version_1(name, tmp_path):
    was = stored(name)
    assert was["version"] == 1
    assert without_additions(programs.output(name, tmp_path), was) == was
