"""Real threads doing random things to one small graph, over and over.

This is what tests the C gate's critical sections on a free-threaded interpreter.
"""

import gc
import itertools
import random
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import partial

import lifeguard
from lifeguard import BusyError, ClosedError

from .failure import Failure
from .ledger import Ledger, Resource

THREADS, STEPS = 4, 60


class Round(Ledger):
    def __init__(self):
        super().__init__()
        self.serials = itertools.count()
        self.lock = lifeguard.Lock()
        self.root = self.make()
        self.handles = [self.make(owner=self.root) for _ in range(3)]
        self.slot = lifeguard.Slot(self.make())
        self.queue = {}  # leases that any thread may take up

    def make(self, **options):
        return self.handle(str(next(self.serials)), cancel=Resource.interrupt, **options)

    def put(self, chance, handle):
        """This drops the handle that was there."""
        self.handles[chance.randrange(len(self.handles))] = handle

    def call(self, chance, handle):
        was_closed, ended = handle.closed, []

        def on_cancel():
            self.require(not ended, "on_cancel ran after its lease had ended")

        try:
            with handle.lease(on_cancel=on_cancel) as resource, resource.in_call():
                self.require(not was_closed, "a lease got in after close began")
                if chance.random() < 0.2:
                    time.sleep(0)
        finally:
            ended.append(None)

    def guarded_call(self, chance, handle):
        _call_both(handle, chance.choice(self.handles))

    def enqueue(self, chance, handle):
        key = next(self.serials)
        with suppress(ClosedError):
            trunk = handle.lease(handoff=True)
            lease = trunk.branch(on_cancel=partial(self.discard, key), handoff=True)
            self.queue[key] = lease
            trunk.release()
            if lease.cancelled:
                self.discard(key)

    def discard(self, key):
        if lease := self.queue.pop(key, None):
            lease.release()

    def dequeue(self, chance, handle):
        with suppress(KeyError), self.queue.popitem()[1] as resource:
            resource.call()

    def child(self, chance, handle):
        lock = self.lock if chance.random() < 0.2 else None
        edge = chance.choice([{"owner": handle}, {"needs": [handle]}])
        lease = handle.lease(handoff=True)
        try:
            self.put(chance, self.make(lock=lock, **edge))
        finally:
            lease.release()

    def fresh(self, chance, handle):
        self.put(chance, self.make(owner=self.root))

    def share(self, chance, handle):
        self.put(chance, handle.share(name="share", owner=chance.choice([None, self.root])))

    def close(self, chance, handle):
        with suppress(BusyError):
            handle.close(**chance.choice([{}, {"wait": False}, {"timeout": 0}]))

    def cancel(self, chance, handle):
        handle.cancel()

    def keep(self, chance, handle):
        handle.keep("buffer", bytearray(8))

    def collect(self, chance, handle):
        cycle = [handle.share(name="share")]
        cycle.append(cycle)
        del cycle
        if chance.random() < 0.05:
            gc.collect(0)

    def swap(self, chance, handle):
        self.slot.swap(self.make())

    def serve(self, chance, handle):
        try:
            with self.slot.lease() as resource:
                resource.call()
        except ClosedError:
            self.require(False, "a swap made a lease fail")

    def work(self, chance):
        actions = [self.call] * 4 + [self.guarded_call, self.enqueue, self.dequeue, self.child]
        actions += [self.fresh, self.share, self.close, self.cancel, self.keep, self.collect]
        actions += [self.swap, self.serve]
        for _ in range(STEPS):
            try:
                chance.choice(actions)(chance, chance.choice(self.handles))
            except ClosedError:
                pass
            except Exception:
                self.require(False, traceback.format_exc())


@lifeguard.guarded
def _call_both(first, second):
    first.call()
    second.call()


def run(seconds, number):
    """Returns the number of operations. `number` seeds their choice, but not their timing."""
    sys.setswitchinterval(1e-5)
    deadline = time.monotonic() + seconds
    for rounds in itertools.count(1):
        round_, start = Round(), threading.Barrier(THREADS)
        sys.unraisablehook = lambda event, r=round_: r.require(False, repr(event.exc_value))

        def work(seed, round_=round_, start=start):
            start.wait()
            round_.work(random.Random(seed))

        seeds = [f"{number} {rounds} {index}" for index in range(THREADS)]
        threads = [threading.Thread(target=work, args=[seed], daemon=True) for seed in seeds]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(30)
            if thread.is_alive():
                stacks = map(traceback.format_stack, sys._current_frames().values())
                raise Failure("a thread hangs\n" + "\n".join(map("".join, stacks)))
        if not round_.violations:
            report = lifeguard.shutdown(timeout=30)
            round_.require(not (report.abandoned or report.errors), str(report))
            round_.balance()
        if round_.violations:
            raise Failure("; ".join(round_.violations[:5]))
        if time.monotonic() > deadline:
            return rounds * THREADS * STEPS
