"""What the threads of a race do."""

import gc
from contextlib import suppress

from lifeguard import ClosedError

from ..scheduler import HEAP, Queue, step

RACES = {}


def race(function):
    RACES[function.__name__] = function
    return function


def call(ledger, handle, **options):
    """Lease and call, unless refused."""
    was_closed = handle.closed
    with suppress(ClosedError), handle.lease(**options) as resource:
        ledger.require(not was_closed, f"a lease got into {handle.name} after close began")
        resource.call()
        ledger.events.append(f"(call on {handle.name})")


def finish(lease):
    """Make the call that a lease was taken for."""
    with lease as resource:
        resource.call()


def close(ledger, handle, *then_destroyed, **options):
    handle.close(**options)
    ledger.require_destroyed(*then_destroyed)


def collect(garbage):
    """Drop what a list holds, as part of a cycle."""
    garbage.append([*garbage])
    garbage[-1].append(garbage[-1])
    step(HEAP, None, True)
    garbage.clear()
    gc.collect(0)


class OnCancel:
    """An `on_cancel` that must run at most once, and not after `end()`."""

    def __init__(self, resource):
        self.resource = resource
        self.runs = []
        self.ends = []

    def __call__(self):
        ledger = self.resource.ledger
        ledger.require(not self.runs, "on_cancel ran twice")
        self.runs.append(None)
        self.resource.interrupt()
        ledger.require(not self.ends, "on_cancel ran after its lease had ended")
        ledger.events.append("(on_cancel)")

    def end(self):
        self.ends.append(None)


class EndlessCall:
    """Ends only if it is interrupted. An interrupt that comes too early is lost, as SQLite's is."""

    def __init__(self):
        self.listening = []

    def run(self, lease):
        with lease as resource:
            resource.call(self.wait)

    def wait(self):
        self.listening.append(queue := Queue())
        queue.get()

    def interrupt(self, resource):
        resource.interrupt()
        for queue in self.listening[:]:
            queue.put()
