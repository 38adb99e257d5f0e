"""A stand-in gives what its object would, in the corners too."""

import asyncio
import os
import signal
import sys

import numpy as np
import pytest

import lifeguard
from lifeguard import DestroyError, isolate
from tests.waiting import until


class Picky(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")


class Table:
    def __init__(self, folder=None):
        self.folder, self.rows, self.kept = folder, {}, (n for n in range(3))

    def __len__(self):
        return len(self.rows)

    def __setitem__(self, key, value):
        self.rows[key] = value

    def __array__(self, dtype=None, copy=None):
        return np.array([[1], [2]], dtype)

    def items(self):
        return self.kept

    def apply(self, function):
        return function()

    def close(self):
        if self.folder is not None:
            self.folder.rmdir()


@pytest.fixture(scope="module")
def table():
    with isolate(Table) as table:
        yield table


def test_truth_assignment_and_conversion_to_an_array(table):
    assert not table
    table["a"] = 1
    assert table
    assert np.asarray(table).tolist() == [[1], [2]]


def test_an_array_keeps_its_byte_order(table):
    assert table.apply(lambda: np.frombuffer(b"abcd", ">u4")).tobytes() == b"abcd"


def test_a_generator_that_the_object_keeps_outlives_a_dropped_stream(table):
    assert next(table.items()) == 0
    assert list(table.items()) == [1, 2]


def test_an_exception_keeps_what_is_in_its_slots(table):
    with pytest.raises(np.exceptions.AxisError, match="axis 4 is out of bounds"):
        table.apply(lambda: np.ones(2).sum(axis=4))


def test_each_exception_in_a_group_keeps_its_type(table):
    def fail():
        awkward = FileNotFoundError(2, "gone", "a.txt")
        awkward.lock = lifeguard.Lock()
        raise ExceptionGroup("two", [Picky(code=7), awkward])

    with pytest.raises(ExceptionGroup) as caught:
        table.apply(fail)
    picky, awkward = caught.value.exceptions
    assert (type(picky), str(picky), awkward.filename) == (Picky, "code 7", "a.txt")


@pytest.mark.parametrize("way", ["close", "aclose"])
def test_a_close_waits_though_its_caller_has_a_stream_open(way, tmp_path):
    async def main():
        table = isolate(lambda: Table(tmp_path / "missing"))
        stream = table.items()
        assert next(stream) == 0
        table.close() if way == "close" else await table.aclose()

    with pytest.raises(DestroyError, match="FileNotFoundError"):
        asyncio.run(main())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux handles SIGTERM by default")
@pytest.mark.parametrize(("number", "is_closed"), [("SIGTERM", True), ("SIGKILL", False)])
def test_a_worker_that_gets_sigterm_closes_its_object(number, is_closed, tmp_path):
    with isolate(lambda: Table(tmp_path)) as table:
        [pid] = lifeguard.usage(table).pids
        os.kill(pid, getattr(signal, number))
        until(lambda: table.closed)
    assert tmp_path.exists() != is_closed
