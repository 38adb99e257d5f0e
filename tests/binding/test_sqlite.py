"""Closing the system's SQLite during a step, with and without lifeguard."""

import pytest

from tests.children import run, run_clean

PROGRAM = """
    import ctypes, ctypes.util, sys, threading, lifeguard
    from ctypes import byref, c_int, c_void_p

    path = ctypes.util.find_library("sqlite3")
    raw, library = ctypes.CDLL(path), lifeguard.Library(path)
    step, finalize, close, interrupt = (
        library.function(f"sqlite3_{name}", c_int, [c_void_p])
        for name in ("step", "finalize", "close", "interrupt")
    )
    ENDLESS = b"WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"
    stepping = threading.Event()
    progress = ctypes.CFUNCTYPE(c_int, c_void_p)(lambda _: stepping.set() or 0)

    for _ in range(int(sys.argv[2])):
        db, query, codes = c_void_p(), c_void_p(), []
        assert raw.sqlite3_open_v2(b":memory:", byref(db), 0x8006, None) == 0  # NOMUTEX
        assert raw.sqlite3_prepare_v2(db, ENDLESS, -1, byref(query), None) == 0
        raw.sqlite3_progress_handler(db, 10_000, progress, None)
        if guarded := sys.argv[1] == "guarded":
            db = lifeguard.Handle(db, close, cancel=interrupt)
            query = lifeguard.Handle(query, finalize, owner=db)
        stepping.clear()
        thread = threading.Thread(target=lambda: codes.append(step(query)))
        thread.start()
        stepping.wait()
        db.close() if guarded else (finalize(query), close(db))
        thread.join()
        assert codes == [9] or not guarded  # SQLITE_INTERRUPT; the control goes on until it crashes
    raw.sqlite3_memory_used.restype = ctypes.c_int64
    print(raw.sqlite3_memory_used())
"""


@pytest.fixture(autouse=True)
def needs_sqlite():
    pytest.importorskip("sqlite3")


def test_close_during_a_step_is_clean():
    assert run_clean(PROGRAM, "guarded", 200) == ["0"]


def test_control_it_crashes_unguarded():
    assert run(PROGRAM, "unguarded", 20).returncode < 0
