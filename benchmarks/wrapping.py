"""Bindings written with lifeguard, against the same bindings without it."""

import ctypes
import io
import sqlite3
import tarfile
from collections.abc import Callable, Iterator
from contextlib import closing

import lifeguard
from benchmarks.comparison import Row, ratio
from benchmarks.core import timer

COMPARE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


def tar() -> Row:
    from tests.binding.bindings import libarchive, libarchive_plain

    def read(reader_class: type) -> None:
        with closing(reader_class(io.BytesIO(data))) as reader:
            assert sum(1 for _ in reader) == 500

    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as file:
        for number in range(500):
            entry = tarfile.TarInfo(f"file {number}")
            entry.size = 100 + number
            file.addfile(entry, io.BytesIO(bytes(entry.size)))
    data = out.getvalue()
    value, detail = ratio(
        *(timer("read(m.Reader)", 5, read=read, m=m) for m in (libarchive, libarchive_plain))
    )
    title = "reading a tar of 500 small files through libarchive, with `lock=`"
    return Row(title, "the same binding in plain ctypes", value, 1.5, 1.15, detail=detail)


def queries() -> Iterator[Row]:
    def connect() -> sqlite3.Connection:
        db = sqlite3.connect(":memory:")
        with db:
            db.execute("CREATE TABLE t (key INTEGER PRIMARY KEY, value TEXT)")
            db.executemany("INSERT INTO t VALUES (?, ?)", [(n, str(n)) for n in range(10_000)])
        return db

    with (
        closing(connect()) as plain,
        closing(lifeguard.proxy(connect(), cancel="interrupt", children=[sqlite3.Cursor])) as ours,
    ):
        for title, source, bounds in [
            ("a new cursor", "db", ()),
            ("one cursor", "cursor", (3, 1.5)),
        ]:
            query = f"{source}.execute('SELECT value FROM t WHERE key = ?', (5000,)).fetchone()"
            value, detail = ratio(
                *(timer(query, 5000, db=db, cursor=db.cursor()) for db in (ours, plain))
            )
            title = f"a proxied `execute` and `fetchone` of one row by key, on {title}"
            yield Row(title, "plain `sqlite3`", value, *bounds, detail=detail)


class Comparer:
    def differ(self, first: int, second: int) -> int:
        return 1


def differ(first: int, second: int) -> int:
    return 1


def callbacks() -> Iterator[Row]:
    """C's `lfind` calls back once for each item, and does nothing else."""
    search = ctypes.CDLL(None).lfind
    count = ctypes.c_size_t(10_000)
    items = ctypes.create_string_buffer(count.value)

    def each_call(pointer: object) -> Callable[[], float]:
        args = items, items, ctypes.byref(count), ctypes.c_size_t(1), pointer
        whole = timer("search(*args)", 2, search=search, args=args)
        return lambda: whole() / count.value

    comparer = Comparer()  # held here, so that the callback holds it weakly, as is usual
    with lifeguard.Handle(1, None) as handle:
        for title, function in [("function", differ), ("bound method", comparer.differ)]:
            pointers = handle.callback(COMPARE, function), COMPARE(function)
            value, detail = ratio(*map(each_call, pointers))
            title = f"a callback to an empty {title}"
            yield Row(title, "a plain ctypes callback", value, 1.6, 1.2, detail=detail)


def measure() -> Iterator[Row]:
    yield tar()
    yield from queries()
    yield from callbacks()
