import ctypes
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lifeguard import ThreadPool
from lifeguard._platform.threads import OwnThread
from lifeguard.audit import LeakError, no_leaks
from tests.audit.leaks import finds, source
from tests.waiting import LIMIT, in_thread


@pytest.fixture
def start():
    """Starts a thread that runs until the test is over."""
    finish, threads = threading.Event(), []

    def start(name):
        threads.append(threading.Thread(target=finish.wait, name=name, daemon=True))
        threads[-1].start()

    yield start
    finish.set()
    for thread in threads:
        thread.join()


def test_a_thread_left_running_is_a_leak(start, impatient):
    start("earlier")
    with finds("thread worker", threads=True, allow=["cache*"]) as caught:
        start("worker")
        start("cache-warmer")
    assert source(caught.value.leaks[0].where) == "threads[-1].start()"


def test_threads_are_not_audited_unless_asked(start):
    with no_leaks():
        start("worker")


def test_a_thread_that_is_ending_is_waited_for(patient):
    with no_leaks(threads=True):
        thread = threading.Thread(target=time.sleep, args=[0.05])
        thread.start()
    assert thread not in threading.enumerate()


def test_a_closed_pool_leaves_nothing_and_an_open_one_does(keep, impatient):
    with no_leaks(threads=True), ThreadPool(2):
        pass
    with finds("open pool", "thread pool-0", threads=True):
        keep(ThreadPool(1, name="pool"))


def test_nested_blocks_report_a_thread_once(start, impatient):
    with no_leaks(threads=True), finds("thread worker", threads=True):
        start("worker")


def test_a_thread_is_not_charged_to_a_parallel_block(start, impatient):
    entered, started = threading.Event(), threading.Event()

    @no_leaks(threads=True)
    def bystander():
        entered.set()
        started.wait(LIMIT)

    other = in_thread(bystander)
    entered.wait(LIMIT)
    with finds("thread worker", threads=True):
        start("worker")
        started.set()
        assert other.result(LIMIT) is None


@pytest.mark.skipif(sys.platform != "linux", reason="native threads are found in /proc")
def test_a_native_thread_is_a_leak_until_it_is_joined(request):
    libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
    semaphore = (ctypes.c_long * 8)()
    assert libc.sem_init(semaphore, 0, 0) == 0

    def begin():
        assert libc.pthread_create(ctypes.byref(thread), None, libc.sem_wait, semaphore) == 0
        assert libc.pthread_setname_np(thread, b"codec") == 0

    def end():
        libc.sem_post(semaphore)
        assert libc.pthread_join(thread, None) == 0

    with no_leaks(threads=True):
        begin()
        end()
    request.getfixturevalue("impatient")
    with pytest.raises(LeakError, match="thread: 'native:codec'"), no_leaks(threads=True):
        begin()
    end()
    with no_leaks(threads=True, allow=["native:*"]):
        begin()
    end()


def test_our_own_threads_are_told_by_type_and_not_by_name(start, impatient):
    finish = threading.Event()
    with finds("thread lifeguard", threads=True):
        OwnThread(target=finish.wait, name="idle").start()
        start("lifeguard")
    finish.set()


def test_an_executors_workers_belong_to_whoever_made_it(impatient):
    with ThreadPoolExecutor() as shared, finds("thread own_0", threads=True):
        own = ThreadPoolExecutor(thread_name_prefix="own")
        assert shared.submit(abs, -1).result() == own.submit(abs, -1).result()
    own.shutdown()
