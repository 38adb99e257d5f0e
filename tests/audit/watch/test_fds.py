# ruff: noqa: SIM115  (files are left open on purpose)

import asyncio
import copy
import importlib
import os
import pickle
import socket
import sqlite3
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from lifeguard.audit import no_leaks
from tests.audit.watch.blocks import leaks_of, libc, told
from tests.waiting import LIMIT, in_thread

DROPPED = "closed only by the collector"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_text("text")
    return str(tmp_path / "data")


def test_what_is_closed_is_no_leak(path):
    with no_leaks(watch=["fds"]):
        with open(path), socket.socket(), tempfile.TemporaryFile():
            os.close(os.dup(1))
        sqlite3.connect(":memory:").close()
        asyncio.run(asyncio.sleep(0))


def test_the_line_is_the_one_whose_file_stayed_open(path, later):
    with leaks_of("fds") as leaks:
        open(path).close()
        later(open(path, "rb").close)
        open(path).close()
    assert told(leaks) == [(path, 'later(open(path, "rb").close)')]


def test_descriptors_with_no_audit_event_have_lines(path, later):
    with open(path) as file, leaks_of("fds") as leaks:
        ends = os.pipe()
        later(os.close, os.dup(file.fileno()))
    for end in ends:
        os.close(end)
    pipe = "pipe", "ends = os.pipe()"
    assert told(leaks) == [pipe, pipe, (path, "later(os.close, os.dup(file.fileno()))")]


def test_a_socket_is_named_by_its_addresses(later):
    with socket.create_server(("127.0.0.1", 0)) as server, leaks_of("fds") as leaks:
        client = socket.create_connection(server.getsockname())
        later(client.close)
        ends = [f"127.0.0.1:{end[1]}" for end in (client.getsockname(), client.getpeername())]
    line = "client = socket.create_connection(server.getsockname())"
    assert told(leaks) == [(f"tcp socket {ends[0]} -> {ends[1]}", line)]


def test_naming_a_socket_leaves_it_blocking(later):
    later(socket.setdefaulttimeout, None)
    with leaks_of("fds"):
        later((kept := socket.socket()).close)
        socket.setdefaulttimeout(5)
    assert os.get_blocking(kept.fileno())


@pytest.mark.parametrize("flags", [0, os.O_CLOEXEC])
def test_what_c_code_opened_is_found_and_not_given_anothers_line(path, later, flags):
    with leaks_of("fds") as leaks:
        open(path).close()
        later(os.close, libc.open(path.encode(), flags))
    assert told(leaks) == [(path, None)]


def test_a_file_reopened_under_the_same_number_is_new(path, later):
    first = open(path)
    with leaks_of("fds") as leaks:
        first.close()
        later(open(path).close)
    assert told(leaks) == [(path, "later(open(path).close)")]


@pytest.mark.parametrize("action", ["error", "ignore"])
def test_dropping_is_found_whatever_the_warning_filters(path, action):
    warnings.simplefilter(action)
    filters = list(warnings.filters)
    with leaks_of("fds") as leaks:
        open(path).read()
        socket.socket()
        cycle = [open(path, "rb")]
        cycle.append(cycle)
        del cycle
        asyncio.new_event_loop()
    assert [leak.name for leak in leaks] == [path, "tcp socket", path, "event loop"]
    assert {leak.detail for leak in leaks} == {DROPPED}
    assert told(leaks)[1][1] == "socket.socket()"
    assert warnings.filters == filters


def test_code_that_expects_the_warning_gets_it(path):
    with no_leaks(watch=["fds"]), pytest.warns(ResourceWarning, match="unclosed file"):
        open(path)


def test_code_that_only_records_warnings_is_told_of_its_drop(path):
    with leaks_of("fds") as leaks, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        open(path)
    assert (told(leaks), len(caught)) == ([(path, "open(path)")], 1)


def test_anything_that_warns_when_it_is_dropped(path):
    with leaks_of("fds") as leaks:
        next(os.scandir(os.path.dirname(path)))
    assert told(leaks)[0][1] == "next(os.scandir(os.path.dirname(path)))"
    assert leaks[0].name.startswith("unclosed scandir iterator")


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_database_left_open_or_dropped(tmp_path, later, in_memory):
    name = ":memory:" if in_memory else str(tmp_path / "a.db")
    with leaks_of("fds") as leaks:
        later(sqlite3.connect(name).close)
        sqlite3.connect(name)
    assert [(name in leak.name, leak.detail) for leak in leaks] == [(True, ""), (True, DROPPED)]
    assert [line for _, line in told(leaks)] == [
        "later(sqlite3.connect(name).close)",
        "sqlite3.connect(name)",
    ]


def test_a_connections_own_class_is_kept():
    class Own(sqlite3.Connection):
        pass

    with no_leaks(watch=["fds"]):
        connection = sqlite3.connect(":memory:", factory=Own)
        connection.close()
    assert type(connection) is Own


def test_work_on_an_executor_has_the_line_that_submitted_it(path, later, impatient):
    with ThreadPoolExecutor() as pool, leaks_of("fds") as leaks:
        later(pool.submit(open, path).result().close)
    assert told(leaks) == [(path, "later(pool.submit(open, path).result().close)")]


@pytest.mark.parametrize("pattern", ["*/data", "fds", "fds:*/data", "fd", "fd:*/data", __name__])
def test_allow(path, later, pattern):
    with no_leaks(watch=["fds"], allow=[pattern]):
        later(open(path).close)


def test_nested_blocks_report_once(path, later):
    with no_leaks(watch=["fds"]), leaks_of("fds") as leaks:
        later(open(path).close)
        later(os.close, libc.open(path.encode(), 0))
    assert len(leaks) == 2


def test_a_parallel_block_is_not_blamed(path, later):
    entered, opened = threading.Event(), threading.Event()

    @no_leaks(watch=["fds"])
    def bystander():
        entered.set()
        opened.wait(LIMIT)

    other = in_thread(bystander)
    entered.wait(LIMIT)
    with leaks_of("fds"):
        later(open(path).close)
        opened.set()
        assert other.result(LIMIT) is None


def test_a_transport_that_is_closing_is_waited_for(patient):
    async def main():
        ours, theirs = socket.socketpair()
        with theirs:
            async with no_leaks(watch=["fds", "threads"]):
                _, writer = await asyncio.open_connection(sock=ours.dup())
                await asyncio.to_thread(ours.close)  # the loop's own executor is no leak either
                writer.close()

    asyncio.run(main())


def test_a_wrapped_function_does_not_become_a_method():
    with no_leaks(watch=["fds"]):

        class Holder:
            pipe = os.pipe

        for end in Holder().pipe():
            os.close(end)


def test_a_wrapped_function_is_pickled_and_copied_as_itself():
    with no_leaks(watch=["all"]):
        for function in os.pipe, os.fork, sqlite3.connect, threading.Thread.start:
            assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function


def test_running_out_of_descriptors_breaks_no_import(later):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    later(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    with no_leaks(watch=["fds"]):
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module("os.missing")
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
