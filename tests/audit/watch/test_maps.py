import mmap

import numpy as np
import pytest

from lifeguard.audit import no_leaks
from tests.audit.watch.blocks import leaks_of, libc, told


@pytest.fixture
def file(tmp_path):
    (tmp_path / "data").write_bytes(bytes(10_000))
    with open(tmp_path / "data", "r+b") as file:
        yield file


@pytest.mark.parametrize("flags", [mmap.MAP_SHARED, mmap.MAP_PRIVATE])
def test_of_a_file_and_anonymous(file, later, flags):
    with leaks_of("maps") as leaks:
        later(mmap.mmap(file.fileno(), 0, flags).close)
        later(mmap.mmap(-1, 50_000, flags).close)
        mmap.mmap(-1, 90_000, flags).close()
    assert told(leaks) == [
        (file.name, "later(mmap.mmap(file.fileno(), 0, flags).close)"),
        ("anonymous", "later(mmap.mmap(-1, 50_000, flags).close)"),
    ]


def test_what_c_code_mapped(file, later):
    with leaks_of("maps") as leaks:
        address = libc.mmap(None, 8192, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), 0)
        later(libc.munmap, address, 8192)
    assert (told(leaks), leaks[0].detail) == ([(file.name, None)], "8,192 bytes")


def test_one_that_takes_anothers_place(file, later):
    old = mmap.mmap(-1, 8192)
    with leaks_of("maps") as leaks:
        old.close()
        later(mmap.mmap(file.fileno(), 8192).close)
    assert [leak.name for leak in leaks] == [file.name]


def test_the_heap_and_what_is_unmapped_are_not_leaks(file):
    with no_leaks(watch=["maps"]):
        large = bytearray(50_000_000)
        np.memmap(file.name)
    assert large
