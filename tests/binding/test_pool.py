import concurrent.futures
import ctypes
import threading

import psutil
import pytest

from lifeguard import ClosedError, DestroyError, Handle, Lock, Scope, ThreadPool
from tests.children import run_clean
from tests.waiting import LIMIT, in_thread, until


def occupy(pool):
    running, finish = threading.Event(), threading.Event()
    pool.submit(lambda: (running.set(), finish.wait(LIMIT)))
    assert running.wait(LIMIT)
    return finish


def test_is_an_executor():
    with ThreadPool(2, name="pool") as pool:
        assert isinstance(pool, concurrent.futures.Executor)
        assert list(pool.map(pow, [2, 3], [2, 2])) == [4, 9]
        assert isinstance(pool.submit(lambda: 1 / 0).exception(LIMIT), ZeroDivisionError)
        assert pool.leases == 0
        futures = [pool.submit(int, "11", base=base) for base in range(2, 30)]
    assert [future.result(0) for future in futures] == list(range(3, 31))
    with pytest.raises(ClosedError, match="'pool'"):
        pool.submit(print)


@pytest.mark.parametrize("cancel", [True, False])
def test_close_cancels_queued_tasks_and_shutdown_does_not(cancel):
    pool = ThreadPool(1)
    finish = occupy(pool)
    queued = pool.submit(int)
    assert pool.leases == 2
    pool.close(wait=False) if cancel else pool.shutdown(wait=False)
    finish.set()
    assert concurrent.futures.wait([queued], LIMIT).done == {queued}
    assert queued.cancelled() == cancel
    until(lambda: pool.destroyed)


def test_no_queued_task_starts_while_a_close_is_cancelling_the_others():
    def free_the_worker(_):
        if not finish.is_set():
            finish.set()
            until(lambda: all(future.done() for future in futures))

    pool = ThreadPool(1)
    finish = occupy(pool)
    futures = [pool.submit(int) for _ in range(3)]
    for future in futures:
        future.add_done_callback(free_the_worker)
    pool.close()
    assert [future.cancelled() for future in futures] == [True] * 3


def test_cancelled_future_gives_up_its_lease():
    with ThreadPool(1) as pool:
        finish = occupy(pool)
        assert pool.submit(int).cancel()
        assert pool.leases == 1
        finish.set()


def test_callbacks_of_cancelled_tasks_may_close_the_pool_but_not_get_in():
    def callback(_):
        pool.close()
        try:
            pool.lease().release()
        except ClosedError:
            refused.append(1)

    pool, refused = ThreadPool(1), []
    finish = occupy(pool)
    for _ in range(300):
        pool.submit(int).add_done_callback(callback)
    pool.close(wait=False)
    assert (pool.leases, len(refused)) == (1, 300)
    finish.set()
    until(lambda: pool.destroyed)


def test_workers_are_gone_with_their_tls_destructors(path):
    library = ctypes.CDLL(path)
    for cycle in range(1, 11):
        with ThreadPool(1) as pool:
            pool.submit(library.visit).result(LIMIT)
            native_id = pool.submit(threading.get_native_id).result(LIMIT)
        assert library.threads_left() == cycle
        assert native_id not in [thread.id for thread in psutil.Process().threads()]


def test_task_may_close_its_own_pool():
    pool = ThreadPool(2)
    pool.submit(pool.close).result(LIMIT)
    until(lambda: pool.destroyed)


@pytest.mark.lifeguard(allow=["dropped"])
def test_dropped_pool_stops():
    with pytest.warns(ResourceWarning, match="dropped"):
        pool = ThreadPool(1, name="dropped")
        worker = pool.submit(threading.current_thread).result(LIMIT)
        del pool
        worker.join(LIMIT)
    assert not worker.is_alive()


@pytest.mark.parametrize("how", ["close", "drop"])
def test_destroy_on_a_pool_that_was_closed_first(how):
    threads = []
    pool = ThreadPool(1)
    worker = pool.submit(threading.get_ident).result(LIMIT)
    handle = Handle(1, lambda _: threads.append(threading.get_ident()), destroy_on=pool, warn=False)
    pool.close()
    assert not pool.destroyed
    if how == "close":
        handle.close()
        assert pool.destroyed
    del handle
    until(lambda: pool.destroyed)
    assert threads == [worker]


def test_destroy_on_keeps_the_order_and_reports_errors():
    gone = []
    with ThreadPool(1) as pool:
        scope = Scope()
        for index in range(6):
            Handle(index, gone.append, owner=scope, destroy_on=pool if index % 2 else None)
        Handle(1, lambda _: 1 / 0, owner=scope, destroy_on=pool)
        with pytest.raises(DestroyError):
            scope.close()
    assert gone == [5, 4, 3, 2, 1, 0]


def test_close_under_the_lock_does_not_wait_for_the_pool_that_needs_it():
    def close_under_lock():
        with lock:
            handle.close()

    lock = Lock()
    with ThreadPool(1) as pool:
        handle = Handle(1, int, lock=lock, destroy_on=pool)
        in_thread(close_under_lock).result(LIMIT)
        until(lambda: handle.destroyed)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [({"workers": 0}, ValueError), ({"workers": 1.5}, TypeError), ({"owner": 3}, TypeError)],
)
def test_bad_input_leaves_no_worker(arguments, error):
    with pytest.raises(error):
        ThreadPool(**{"workers": 1, "name": "bad", **arguments})
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("bad")]


def test_the_exit_destroys_on_the_pool():
    code = """
        import threading, lifeguard
        pool = lifeguard.ThreadPool(1, name="pool")
        report = lambda _: print(threading.current_thread().name)
        handle = lifeguard.Handle(1, report, destroy_on=pool)
    """
    assert run_clean(code) == ["pool-0"]
