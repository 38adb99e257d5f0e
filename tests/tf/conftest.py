import importlib.util
import os
import subprocess
import sys

import pytest

from tests.children import ROOT

# TensorFlow's own notices would fill stderr. On some CPUs, one about oneDNN ignores the log level.
os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")
# A run that counts for ever keeps one of these threads, and other runs must get a turn.
os.environ["TF_NUM_INTEROP_THREADS"] = "8"


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Where models.py has written its models."""
    if importlib.util.find_spec("tensorflow") is None:
        pytest.skip("needs the tf extra")
    folder = tmp_path_factory.mktemp("tf")
    subprocess.run([sys.executable, "-m", "tests.tf.models", folder], cwd=ROOT, check=True)
    return folder


@pytest.fixture(scope="session")
def graph_path(folder):
    return folder / "graph.pb"


@pytest.fixture(scope="session")
def saved_model(folder):
    return folder / "saved modèl"
