import textwrap

import pytest

from tests.children import run_clean

pytest.importorskip("gevent")

PATCH = "from gevent import monkey; monkey.patch_all()\n"


@pytest.fixture(params=["before", "after"])
def under_gevent(request):
    steps = [PATCH, "import lifeguard\n"]
    opening = "".join(steps if request.param == "before" else reversed(steps))

    def run(code):
        return run_clean(opening + "import gevent, time\n" + textwrap.dedent(code), timeout=30)

    return run


def test_close_waits_for_another_greenlet(under_gevent):
    code = """
        def request():
            with handle.lease():
                while not handle.closed:
                    time.sleep(0.001)
                print("call over")
        handle = lifeguard.Handle("destroyed", print)
        gevent.spawn(request)
        time.sleep(0)
        while not handle.leases:
            time.sleep(0.001)
        handle.close()
        print("closed")
    """
    assert under_gevent(code) == ["call over", "destroyed", "closed"]


def test_a_lock_excludes_greenlets(under_gevent):
    code = """
        def most_inside(lock):
            def use():
                with handle.lease():
                    time.sleep(0.005)
                    return handle.leases
            handle = lifeguard.Handle(1, None, lock=lock)
            return max(each.get() for each in [gevent.spawn(use) for _ in range(3)])
        print(most_inside(lifeguard.Lock()), most_inside(None))
    """
    assert under_gevent(code) == ["1 3"]


def test_a_pool_has_real_threads(under_gevent):
    code = """
        import threading
        with lifeguard.ThreadPool(2) as pool:
            print(pool.submit(threading.get_native_id).result() != threading.get_native_id())
            print(list(pool.map(abs, [-1, -2])))
            lifeguard.Handle("destroyed", print, destroy_on=pool).close()
    """
    assert under_gevent(code) == ["True", "[1, 2]", "destroyed"]


def test_the_exit_drains_a_greenlet_and_is_quiet(under_gevent):
    code = """
        from gevent.event import Event
        def request():
            with handle.lease(on_cancel=stop.set):
                stop.wait()
                print("call over")
        handle, stop = lifeguard.Handle("destroyed", print), Event()
        gevent.spawn(request)
        while not handle.leases:
            time.sleep(0.001)
    """
    assert under_gevent(code) == ["call over", "destroyed"]
