# ruff: noqa: SIM115  (files are left on purpose)

import os
import shutil
import tempfile

from lifeguard.audit import no_leaks
from tests.audit.watch.blocks import leaks_of, told


def test_files_and_folders_that_are_left(later):
    with leaks_of("temp") as leaks:
        later(shutil.rmtree, folder := tempfile.mkdtemp())
        os.close(tempfile.mkstemp(dir=folder)[0])
        file = tempfile.NamedTemporaryFile(delete=False)
        file.close()
        later(os.remove, file.name)
    assert told(leaks) == [
        (folder, "later(shutil.rmtree, folder := tempfile.mkdtemp())"),
        (file.name, "file = tempfile.NamedTemporaryFile(delete=False)"),
    ]


def test_a_folder_that_only_the_collector_removes():
    with leaks_of("temp") as leaks:
        folder = tempfile.TemporaryDirectory()
        name = folder.name
        del folder
    assert told(leaks) == [(name, "folder = tempfile.TemporaryDirectory()")]
    assert leaks[0].detail == "removed only by the collector"


def test_what_is_removed_or_is_in_pytests_folder_is_no_leak(tmp_path):
    with no_leaks(watch=["temp"]), tempfile.TemporaryDirectory(), tempfile.NamedTemporaryFile():
        tempfile.mkdtemp(dir=tmp_path)
