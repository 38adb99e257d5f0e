"""Ordinary programs for real packages, which must print the same with and without a proxy.

Each has `guard(obj, **options)`, and runs twice in one child process, in a new folder each time.
"""

import textwrap
from importlib.util import find_spec

import pytest

from tests.children import run_clean

RUNNER = """
    import os, sys, lifeguard

    def attempt(step):
        try:
            step()
        except Exception:
            return "refused"
        return "ran"

    for name, guard in ("raw", lambda obj, **_: obj), ("proxy", lifeguard.proxy):
        os.mkdir(folder := os.path.join(sys.argv[2], name))
        os.chdir(folder)
        print("run")
        exec(sys.argv[1], {"guard": guard, "attempt": attempt, "is_proxy": name == "proxy"})
"""

SQLITE3 = """
    import sqlite3
    def connect():
        children = [sqlite3.Cursor, sqlite3.Blob]
        return guard(sqlite3.connect("db"), cancel="interrupt", children=children)

    db = connect()
    with db:
        db.execute("CREATE TABLE t (x, b)")
        db.executemany("INSERT INTO t VALUES (?, zeroblob(4))", [(n,) for n in range(5)])
    try:
        with db as same:
            same.execute("DELETE FROM t")
            raise KeyError
    except KeyError:
        print(db.in_transaction, db.total_changes)
    db.create_function("twice", 1, lambda x: 2 * x)
    cursor = db.execute("SELECT twice(x) FROM t")
    print(cursor.description, cursor.fetchone(), cursor.fetchmany(2), list(cursor))
    with db.blobopen("t", "b", 1) as blob:
        blob[1:3] = b"ab"
        print(len(blob), blob.read())
    blob.close()
    db.row_factory = sqlite3.Row
    print([dict(row) for row in db.execute("SELECT * FROM t")], list(db.iterdump()))
    db.close()
    print(attempt(cursor.fetchall), attempt(db.commit))

    def outliving():
        return guard(sqlite3.connect("db")).blobopen("t", "b", 1)
    print(outliving().read())
"""

APSW = """
    import apsw
    db = guard(apsw.Connection("db"), cancel="interrupt", children=[apsw.Cursor, apsw.Blob])
    db.execute("CREATE TABLE t (x)")
    with db:
        db.execute("INSERT INTO t VALUES (1)")
        with db:
            db.execute("INSERT INTO t VALUES (2)")
        try:
            with db:
                db.execute("INSERT INTO t VALUES (3)")
                raise KeyError
        except KeyError:
            print(db.in_transaction)
    db.execute("BEGIN")
    with db:
        db.execute("INSERT INTO t VALUES (x'6162')")
    db.execute("COMMIT")
    with db.blob_open("main", "t", "x", 3, False) as blob:
        print(blob.read())
    class Tracer:
        def trace(self, cursor, sql, bindings):
            print(sql)
            return True
    db.exec_trace = (tracer := Tracer()).trace
    saved, db.exec_trace = db.exec_trace, None
    db.exec_trace = saved
    print(db.exec_trace == tracer.trace, db.execute("SELECT count(*) FROM t").get)
    db.close()
    print(list(apsw.Connection("db").execute("SELECT * FROM t")), attempt(db.cursor))
"""

LMDB = """
    import lmdb
    CHILDREN = [lmdb.Transaction, lmdb.Cursor]
    with guard(lmdb.open("db", max_dbs=1, sync=False), children=CHILDREN) as env:
        table = env.open_db(b"table")
        with env.begin(write=True, db=table) as transaction:
            for number in range(3):
                transaction.put(b"%d" % number, b"x" * number)
            with env.begin(write=True, parent=transaction, db=table) as nested:
                nested.put(b"nested", b"y")
        try:
            with env.begin(write=True, db=table) as transaction:
                transaction.delete(b"1")
                raise KeyError
        except KeyError:
            pass
        with env.begin(db=table, buffers=True) as transaction, transaction.cursor() as cursor:
            print([(bytes(key), bytes(value)) for key, value in cursor])
            print(cursor.set_range(b"2"), [bytes(key) for key in cursor.iternext(values=False)])
    print(attempt(env.stat))
    env.close()

    def outliving():
        env = guard(lmdb.open("db", max_dbs=1, sync=False))
        transaction = env.begin(db=env.open_db(b"table"), buffers=True)
        return transaction, transaction.get(b"2")
    transaction, value = outliving()
    print(bytes(value), bytes(transaction.get(b"nested")))
"""

H5PY = """
    import h5py, numpy as np
    CHILDREN = [h5py.Group, h5py.Dataset]
    with guard(h5py.File("data.h5", "w"), children=CHILDREN) as file:
        group = file.create_group("group")
        data = group.create_dataset("data", data=np.arange(6).reshape(2, 3), maxshape=(None, 3))
        data[0, :2] = 9
        data.resize(3, axis=0)
        data.attrs["unit"] = "m"
        file["link"] = data
        print(file["link"] == data, len({file["link"], data}), "group" in file, len(data))
        print(file.keys() == {"group", "link"}, [each.name for each in file.values()])
    print(attempt(lambda: data[:]))
    file.close()
    with guard(h5py.File("data.h5"), children=CHILDREN) as file:
        data = file["group/data"]
        arrays = np.asarray(data), data[1:], data[()]
        print(dict(data.attrs), np.mean(data), data.dtype, data.parent.name)
    print([array.tolist() for array in arrays])
    h5py.File("data.h5", "a").close()  # which fails if the arrays have kept it open

    def outliving():
        return guard(h5py.File("data.h5"))["link"]
    print(outliving()[0])
"""

DUCKDB = """
    import duckdb
    CHILDREN = [duckdb.DuckDBPyConnection, duckdb.DuckDBPyRelation]
    raw = duckdb.connect("db", config={"threads": 1})
    with guard(raw, cancel="interrupt", children=CHILDREN) as db:
        db.execute("CREATE TABLE t AS SELECT range AS x FROM range(5)")
        db.begin()
        db.execute("DELETE FROM t")
        db.rollback()
        with db.cursor() as cursor:
            print(cursor.execute("SELECT sum(x) FROM t WHERE x > ?", [1]).fetchall())
        rows = db.sql("SELECT * FROM t").filter("x > 2")
        print(rows.union(rows).order("x").fetchall(), len(rows), rows.columns)
        column = db.execute("SELECT * FROM t").fetchnumpy()["x"]
    assert not is_proxy or (db.closed and cursor.closed and db.handle.destroyed)
    print(column.tolist(), attempt(lambda: db.execute("SELECT 1")))
    db.close()
"""

PYMUPDF = """
    import warnings
    with warnings.catch_warnings(action="ignore"):
        import pymupdf
    CHILDREN = [pymupdf.Page, pymupdf.Pixmap]
    with guard(pymupdf.open(), children=CHILDREN) as document:
        for text in "one", "two":
            document.new_page(width=100, height=100).insert_text((10, 50), text)
        document.save("out.pdf")
    print(attempt(lambda: len(document)))
    with guard(pymupdf.open("out.pdf"), children=CHILDREN) as document:
        print([page.get_text() for page in document], document[-1].number, document[0].rect)
        print([page.number for page in document[:]], document.metadata["format"])
        picture = document[0].get_pixmap()
        print(picture.width, bytes(picture.samples_mv) == picture.samples)
        with guard(pymupdf.open()) as copy:
            copy.insert_pdf(document, from_page=1)
            print(copy[0].get_text())

    def outliving():
        return guard(pymupdf.open("out.pdf"))[1]
    print(attempt(lambda: outliving().get_text()))
"""


def case(package, program, *marks):
    is_missing = pytest.mark.skipif(find_spec(package) is None, reason=f"needs {package}")
    return pytest.param(program, id=package, marks=[is_missing, *marks])


@pytest.mark.parametrize(
    "program",
    [
        case("sqlite3", SQLITE3),
        case("lmdb", LMDB),
        case("apsw", APSW, pytest.mark.slow),
        case("h5py", H5PY, pytest.mark.slow),
        case("duckdb", DUCKDB, pytest.mark.slow),
        case("pymupdf", PYMUPDF, pytest.mark.slow),
    ],
)
def test_a_program_prints_the_same_through_a_proxy(program, tmp_path):
    lines = run_clean(RUNNER, textwrap.dedent(program), tmp_path)
    second = lines.index("run", 1)
    assert second > 2 and lines[second:] == lines[:second]
