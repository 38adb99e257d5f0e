"""A call in flight on another thread, for a test to close a handle under."""

import threading

from tests.waiting import LIMIT, in_thread


class Call:
    """Holds a lease on its own thread, until the `with` block ends or `finish` is called."""

    def __init__(self, handle, *, cancellable=False):
        self.stop = threading.Event()
        entered = threading.Event()

        def stay_in_the_call():
            with self.lease:
                entered.set()
                assert self.stop.wait(LIMIT)

        self.lease = handle.lease(on_cancel=self.stop.set if cancellable else None, handoff=True)
        self.done = in_thread(stay_in_the_call, name="caller")
        assert entered.wait(LIMIT)

    def finish(self):
        self.stop.set()
        self.done.result(LIMIT)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.finish()
