"""Real threads doing random things to one small graph, over and over.

This is what tests the C gate's mutexes on a free-threaded interpreter.
"""

import ctypes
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
from .patching import never_look_again

THREADS, STEPS = 4, 60

_MEMORY = ctypes.create_string_buffer(8)
_PROTOTYPE = ctypes.CFUNCTYPE(None)


class Round(Ledger):
    def __init__(self):
        super().__init__()
        self.serials = itertools.count()
        self.locks = [lifeguard.Lock(), lifeguard.Limit(2)]
        self.barrier = threading.Barrier(THREADS)
        self.root = self.make()
        self.handles = [self.make(owner=self.root) for _ in range(3)]
        self.first = self.make(owner=self.root)
        self.slot = lifeguard.Slot(self.version())
        self.queue = {}  # leases that any thread may take up

    def make(self, **options):
        return self.handle(str(next(self.serials)), cancel=Resource.interrupt, **options)

    def version(self):
        version = self.make()
        self[version.name].part = self.make(owner=version)
        return version

    def put(self, chance, handle):
        """This drops the handle that was there."""
        self.handles[chance.randrange(len(self.handles))] = handle

    def call(self, chance, handle):
        was_closed, ended = handle.closed, []

        def on_cancel():
            self.require(not ended, "on_cancel ran after its lease had ended")

        try:
            with handle.lease(on_cancel=on_cancel) as resource:
                self.require(not was_closed, "a lease got in after close began")
                resource.call(partial(time.sleep, 0) if chance.random() < 0.2 else bool)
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
        lock = chance.choice(self.locks) if chance.random() < 0.3 else None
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

    def need(self, chance, handle):
        with suppress(ValueError):  # a cycle
            handle.need("key", chance.choice([None, *self.handles]))

    def transfer(self, chance, handle):
        given = self.make()
        given.transfer(to=handle)
        self[given.name].is_optional = True
        self.put(chance, given.share(name="share") if chance.random() < 0.5 else self.make())

    def detach(self, chance, handle):
        with suppress(BusyError):
            resource = handle.detach()
            self.require(not resource.calls, f"{resource.name} was detached during a call")
            resource.is_optional = True

    def view(self, chance, handle):
        lease = handle.lease(handoff=True)
        try:
            resource, view = lease.value, handle.view(8, address=_MEMORY)
        finally:
            lease.release()
        time.sleep(0)
        self.require(not resource.frees, f"{resource.name} was destroyed under a view")
        del view

    def call_back(self, chance, handle):
        lifeguard.guarded(handle.callback(_PROTOTYPE, partial(time.sleep, 0)))()

    def collect(self, chance, handle):
        cycle = [handle.share(name="share")]
        cycle.append(cycle)
        del cycle
        if chance.random() < 0.05:
            gc.collect(0)

    def swap(self, chance, handle):
        self.slot.swap(self.version())

    def serve(self, chance, handle):
        try:
            with self.slot.lease() as resource, resource.part.lease() as part:
                part.call()
        except ClosedError:
            self.require(False, "a swap made a lease fail")

    def close_during_a_call(self, index):
        """Random timing might never bring this about, so each round opens with it."""

        def in_step():
            self.barrier.wait()  # all are in a call
            if index == 0:
                self.first.close(wait=False)
            self.barrier.wait()
            with suppress(ClosedError), self.first.lease():
                self.require(False, "a lease got in after close began")
            self.barrier.wait()

        with self.first.lease() as resource:
            resource.call(in_step)

    def work(self, index, chance):
        self.close_during_a_call(index)
        actions = [self.call] * 4 + [self.guarded_call, self.enqueue, self.dequeue, self.child]
        actions += [self.fresh, self.share, self.close, self.cancel, self.keep, self.collect]
        actions += [self.swap, self.serve, self.need, self.transfer, self.detach, self.view]
        actions += [self.call_back]
        for _ in range(STEPS):
            if self.violations:
                return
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
    never_look_again()
    deadline = time.monotonic() + seconds
    for rounds in itertools.count(1):
        round_ = Round()
        sys.unraisablehook = lambda event, r=round_: r.require(False, repr(event.exc_value))
        chances = [random.Random(f"{number} {rounds} {index}") for index in range(THREADS)]
        threads = [
            threading.Thread(target=round_.work, args=each, daemon=True)
            for each in enumerate(chances)
        ]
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
            raise Failure(round_.violations[0])  # the rest may be its effects
        if time.monotonic() > deadline:
            return rounds * THREADS * STEPS
