"""The `sqlite3` and `lmdb` packages behind a proxy, closed while other threads read."""

import pytest

from tests.children import run, run_clean

READERS = """
    def work():
        try:
            while True:
                read(db)
                reading.set()
        except Exception as error:
            errors.add(type(error).__name__)

    errors = set()
    for _ in range(int(sys.argv[2])):
        db, reading = connect(), threading.Event()
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        reading.wait()
        db.close()
        for thread in threads:
            thread.join()
    print(*sorted(errors))
"""

SQLITE = """
    import sqlite3, sys, threading, lifeguard
    from lifeguard._platform.stdlib import has_gil
    COUNT = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT ?) SELECT i FROM n"

    def connect():
        # The package's statement cache is not safe to share between threads.
        db = sqlite3.connect(":memory:", check_same_thread=False, cached_statements=0)
        if sys.argv[1] == "plain":
            return db
        if sys.argv[1] == "proxy":
            # With no GIL, two threads that make cursors at once corrupt the package's list of them.
            lock = None if has_gil() else lifeguard.Lock()
            return lifeguard.proxy(db, children=[sqlite3.Cursor], lock=lock)
        return lifeguard.proxy(db, cancel="interrupt", children=[sqlite3.Cursor])

    def read(db):
        assert [i for (i,) in db.execute(COUNT, [50])] == list(range(1, 51))
"""

LMDB = """
    import sys, threading, lifeguard, lmdb
    VALUE = b"x" * 5000

    def connect():
        db = lmdb.open(sys.argv[3], sync=False)
        if sys.argv[1] == "proxy":
            db = lifeguard.proxy(db, children=[lmdb.Transaction, lmdb.Cursor])
        with db.begin(write=True) as transaction:
            for key in range(20):
                transaction.put(b"%d" % key, VALUE)
        return db

    def read(db):
        with db.begin() as transaction:
            assert transaction.get(b"7") == VALUE
            assert [value for _, value in transaction.cursor()] == [VALUE] * 20
"""

# With `buffers=True` a value points into the database's mapping.
ZERO_COPY = """
    db = connect()
    transaction = db.begin(buffers=True)
    value = transaction.get(b"7")
    db.close()
    print(bytes(value) == VALUE)
    del value
"""


def test_sqlite():
    assert run_clean(SQLITE + READERS, "proxy", 50) == ["ClosedError"]


def test_sqlite_with_interrupts():
    [errors] = run_clean(SQLITE + READERS, "interrupting", 50)
    assert {"ClosedError"} <= set(errors.split()) <= {"ClosedError", "OperationalError"}


def test_control_sqlite_crashes():
    assert run(SQLITE + READERS, "plain", 1000).returncode < 0


def test_closing_sqlite_interrupts_a_query():
    code = """
    db, started = connect(), threading.Event()
    db.set_progress_handler(started.set, 1000)
    def query():
        try:
            db.execute(f"SELECT count(*) FROM ({COUNT})", [-1])
        except sqlite3.OperationalError as error:
            print(error)
    threading.Thread(target=query).start()
    started.wait()
    db.close()
    """
    assert run_clean(SQLITE + code, "interrupting") == ["interrupted"]


def test_lmdb(tmp_path):
    pytest.importorskip("lmdb")
    assert run_clean(LMDB + READERS, "proxy", 50, tmp_path) == ["ClosedError"]


def test_lmdb_without_copies(tmp_path):
    pytest.importorskip("lmdb")
    assert run_clean(LMDB + ZERO_COPY, "proxy", 1, tmp_path) == ["True"]


def test_control_lmdb_without_copies_crashes(tmp_path):
    pytest.importorskip("lmdb")
    assert run(LMDB + ZERO_COPY, "plain", 1, tmp_path).returncode < 0
