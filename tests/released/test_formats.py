"""What each release stored still opens, and what reads its JSON can read today's."""

import pickle
import shutil

import numpy as np
import pytest

from lifeguard.ort import InferenceSession
from tests.ort import models
from tests.ort.models import FEED, X
from tests.released import programs
from tests.released.record import STORED, stored
from tests.released.subclass import Model

MODEL = STORED / "0.2.0" / "model.onnx"  # it multiplies by three
PICKLE_FORMATS = {"0.1.0": 1, "0.2.0": 2, "0.3.0": 2}


def unpickled(release, name, folder=""):
    """A stored session. If its model is a file, it looks for that in this folder."""
    data = (STORED / release / f"session_{name}.pickle").read_bytes()
    path = str(folder).replace("\\", "/")  # in a pickle's text, a backslash may start an escape
    return pickle.loads(data.replace(b"/FOLDER", path.encode("raw-unicode-escape")))


def assert_multiplies(session, factor):
    np.testing.assert_array_equal(session.run(None, FEED)[0], factor * X)


def test_a_plain_session_in_format_1():
    with unpickled("0.1.0", "plain") as session:
        assert type(session) is InferenceSession
        assert_multiplies(session, 2)


@pytest.mark.parametrize("release", PICKLE_FORMATS)
def test_a_session_keeps_its_options_name_and_attributes_and_pickles_again(release, tmp_path):
    shutil.copy(MODEL, tmp_path)
    with unpickled(release, "configured", tmp_path) as old, pickle.loads(pickle.dumps(old)) as new:
        for session in old, new:
            assert_multiplies(session, 3)
            assert (session.label, session.handle.name) == ("kept", "mine")
            assert not session._enable_fallback
            assert session.get_providers() == ["CPUExecutionProvider"]
            assert session.get_inputs()[0].shape == [1, 4]
            options = session.get_session_options()
            assert options.intra_op_num_threads == 3
            assert options.get_session_config_entry("anything.at.all") == "yes"


def test_a_stored_option_that_is_an_enum_keeps_its_value():
    with unpickled("0.1.0", "configured") as session:
        assert session.get_session_options().graph_optimization_level.name == "ORT_ENABLE_BASIC"


@pytest.mark.parametrize(("release", "version"), PICKLE_FORMATS.items())
def test_a_subclass_that_install_guarded(release, version, tmp_path):
    lines = (STORED / release / "session_installed.pickle").read_bytes().splitlines()
    [field] = [number for number, line in enumerate(lines) if line.endswith(b"Vversion")]
    assert lines[field + 2] == b"I%d" % version
    shutil.copy(MODEL, tmp_path)
    with unpickled(release, "installed", tmp_path) as session:
        assert isinstance(session, Model)
        assert isinstance(session, InferenceSession)
        assert_multiplies(session, 3)


def test_format_1_loads_whatever_is_in_its_file(tmp_path):
    (tmp_path / "tiny.onnx").write_bytes(models.tiny(5))
    with unpickled("0.1.0", "file", tmp_path) as session:
        assert_multiplies(session, 5)


def test_format_1_passed_on_unloaded_notes_its_file_at_the_first_load(tmp_path):
    path = tmp_path / "tiny.onnx"
    path.write_bytes(models.tiny(5))
    with unpickled("0.1.0", "file", tmp_path) as old, pickle.loads(pickle.dumps(old)) as new:
        assert_multiplies(new, 5)
        path.write_bytes(models.tiny(6))
        with pytest.raises(RuntimeError, match="has changed"):
            new.set_providers(["CPUExecutionProvider"])


def test_format_2_refuses_a_file_that_has_changed(tmp_path):
    (tmp_path / MODEL.name).write_bytes(models.tiny(5))
    with (
        unpickled("0.2.0", "configured", tmp_path) as session,
        pytest.raises(RuntimeError, match="has changed"),
    ):
        session.run(None, FEED)


@pytest.mark.parametrize(("release", "version"), [("0.2.0", 1), ("0.3.0", 2)])
def test_a_baseline_lets_its_leaks_pass(release, version, tmp_path):
    assert programs.run_leaky_suite(tmp_path).returncode == pytest.ExitCode.TESTS_FAILED
    assert stored(f"{release}/baseline")["version"] == version
    shutil.copy(STORED / release / "baseline.json", tmp_path)
    result = programs.run_leaky_suite(tmp_path, "--lifeguard-baseline=baseline.json")
    assert result.returncode == pytest.ExitCode.OK, result.stdout + result.stderr


def without_additions(now, was):
    """`now`, less the fields that `was` does not have."""
    if isinstance(now, dict) and isinstance(was, dict):
        return {key: without_additions(now[key], was[key]) for key in now if key in was}
    if isinstance(now, list) and isinstance(was, list) and len(now) == len(was):
        return list(map(without_additions, now, was))
    return now


def without_wording(document):
    """`held_by` is a list of texts for people, whose words may change."""
    for entry in document.get("leaks") or document["handles"]:
        entry["held_by"] = [type(text) for text in entry["held_by"]]
    return document


@pytest.mark.parametrize("name", programs.COMMANDS)
def test_json_version_1(name, tmp_path):
    now = without_wording(programs.output(name, tmp_path))
    for release in "0.1.0", "0.2.0", "0.3.0":
        was = without_wording(stored(f"{release}/{name}"))
        assert was["version"] == 1
        assert without_additions(now, was) == was
