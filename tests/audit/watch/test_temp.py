# ruff: noqa: SIM115  (files are left on purpose)

import os
import shutil
import socket
import sqlite3
import tempfile

import pytest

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


@pytest.fixture
def temp(monkeypatch):
    """A temporary folder of the system's with a short path, which a socket needs."""
    with tempfile.TemporaryDirectory(dir="/tmp" if os.name == "posix" else None) as folder:
        os.mkdir(f"{folder}/temp")
        monkeypatch.setenv("TMPDIR", f"{folder}/temp")
        yield f"{folder}/temp"


def bind(path):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)


MAKERS = {
    "symlink": lambda path, outside: os.symlink(outside, path),
    "link": lambda path, outside: os.link(outside, path),
    "move": lambda path, outside: shutil.move(outside, path),
    "socket": lambda path, outside: bind(path),
    "database": lambda path, outside: sqlite3.connect(path).close(),
    "database_uri": lambda path, outside: sqlite3.connect(f"file:{path}?a=b", uri=True).close(),
    "folder_with_slash": lambda path, outside: os.mkdir(f"{path}/"),
}


@pytest.mark.parametrize("maker", MAKERS)
def test_each_way_to_leave_a_temporary_file_is_seen(temp, maker):
    open(outside := f"{temp}.outside", "x").close()
    with leaks_of("temp") as leaks:
        MAKERS[maker](f"{temp}/left", outside)
    left = os.path.normpath(f"{temp}/left")
    assert [(leak.name, leak.where.file) for leak in leaks] == [(left, __file__)]


def test_a_renamed_temporary_file_keeps_the_line_that_made_it(temp):
    with leaks_of("temp") as leaks:
        os.mkdir(f"{temp}/draft")
        os.replace(f"{temp}/draft", f"{temp}/final")
    assert told(leaks) == [(os.path.normpath(f"{temp}/final"), 'os.mkdir(f"{temp}/draft")')]


def test_an_older_temporary_file_that_is_moved_aside_and_back_is_no_leak(temp):
    os.mkdir(f"{temp}/older")
    with no_leaks(watch=["temp"]):
        os.rename(f"{temp}/older", f"{temp}/aside")
        os.rename(f"{temp}/aside", f"{temp}/older")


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
