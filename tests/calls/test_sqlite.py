"""Timeouts on the system's SQLite, whose interrupt is lost unless a statement is running."""

import sqlite3
import threading

import pytest

from lifeguard import DeadlineError, Handle, Lock, call, deadline
from tests.children import run_clean
from tests.waiting import LIMIT, in_thread, until

ENDLESS = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"
FINITE = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 5000) SELECT count(*) FROM n"


@pytest.fixture
def db():
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    with Handle(connection, sqlite3.Connection.close, name="db", lock=Lock()) as db:
        yield db


def query(sql):
    return lambda connection: connection.execute(sql).fetchone()[0]


def test_a_timeout_interrupts_a_step(db):
    with pytest.raises(DeadlineError, match="'db'") as caught:
        call(db, query(ENDLESS), timeout=0.1, cancel=sqlite3.Connection.interrupt)
    assert caught.value.__cause__.sqlite_errorname == "SQLITE_INTERRUPT"
    assert call(db, query(FINITE)) == 5000


def test_a_timeout_that_lands_before_the_step_still_stops_it(db):
    lost = threading.Event()

    def interrupt(connection):
        connection.interrupt()
        lost.set()

    def begin_late(connection):
        assert lost.wait(LIMIT)
        return query(ENDLESS)(connection)

    with pytest.raises(DeadlineError), deadline(0.1):
        call(db, begin_late, cancel=interrupt)
    assert lost.is_set()


def test_control_a_single_interrupt_before_the_step_is_lost(db):
    with db.lease() as connection:
        connection.interrupt()
        assert query(FINITE)(connection) == 5000


def test_one_threads_timeouts_never_interrupt_anothers_queries(db):
    def impatient():
        for turn in range(200):
            with pytest.raises(DeadlineError):
                call(db, query(ENDLESS), timeout=turn * 1e-5, cancel=sqlite3.Connection.interrupt)

    other = in_thread(impatient)
    until(lambda: call(db, query(FINITE)) == 5000 and other.done())
    other.result()


def test_through_the_c_api_a_shutdown_interrupts_with_a_closing_library():
    lines = run_clean(
        f"""
        import ctypes.util, threading, lifeguard
        from ctypes import byref, c_char_p, c_int, c_void_p
        from tests.waiting import in_thread

        library = lifeguard.Library(ctypes.util.find_library("sqlite3"))
        open_ = library.function("sqlite3_open_v2", c_int, [c_char_p, c_void_p, c_int, c_void_p])
        execute = library.function("sqlite3_exec", c_int, [c_void_p, c_char_p] + [c_void_p] * 3)
        close = library.function("sqlite3_close", c_int, [c_void_p])
        interrupt = library.function("sqlite3_interrupt", None, [c_void_p])

        def endless(pointer):
            began.set()
            if code := execute(pointer, {ENDLESS.encode()}, None, None, None):
                raise OSError(code)

        began, pointer = threading.Event(), c_void_p()
        assert open_(b":memory:", byref(pointer), 0x8006, None) == 0  # NOMUTEX
        db = lifeguard.Handle(pointer, close, name="db")
        for turn in range(100):
            try:
                lifeguard.call(db, endless, timeout=turn * 2e-5, cancel=interrupt)
            except lifeguard.DeadlineError:
                continue
            print("not stopped")
        began.clear()
        running = lifeguard.submit(db, endless, cancel=interrupt)
        began.wait()
        print(lifeguard.shutdown(timeout=30).abandoned, type(running.exception()).__name__)
        """
    )
    assert lines == ["[] CallCancelledError"]
