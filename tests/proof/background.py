"""Holding lifeguard's own threads back, so that a check decides when they run."""

import threading
from functools import partial
from queue import SimpleQueue

from lifeguard._platform.timer import timer
from lifeguard._platform.waiter import Waiter
from tests.waiting import LIMIT

from .patching import divert_threads


class Background:
    """Each task gets a real thread, but runs only within `catch_up`. No alarm ever goes off."""

    def __init__(self):
        self._ready = []  # functions that each let one thread go on
        self._asleep = {}  # by its waiter, the function that lets a thread go on
        self._stopped = SimpleQueue()  # gets an item when the running thread sleeps or ends
        self._local = threading.local()
        self._sleep = Waiter.sleep
        divert_threads(self._hold_back)
        timer.watch = lambda alarm, when: True
        Waiter.sleep = lambda waiter, seconds: self._sleep_on(waiter, seconds)

    def catch_up(self):
        """Run the threads one at a time, until each has ended or is asleep."""
        while True:
            for waiter in [each for each in self._asleep if not each._queue.empty()]:
                self._ready.append(self._asleep.pop(waiter))
            if not self._ready:
                return
            self._ready.pop(0)()
            self._stopped.get(timeout=LIMIT)

    def _hold_back(self, task):
        self._ready.append(partial(self._start, task))

    def _start(self, task):
        def run():
            self._local.is_held_back = True
            task()
            self._stopped.put(None)

        threading.Thread(target=run, daemon=True).start()

    def _sleep_on(self, waiter, seconds):
        if getattr(self._local, "is_held_back", False):
            go = SimpleQueue()
            self._asleep[waiter] = partial(go.put, None)
            self._stopped.put(None)
            go.get()
        self._sleep(waiter, seconds)
