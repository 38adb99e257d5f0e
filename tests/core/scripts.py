"""The opening lines that the child programs of these tests share."""

import textwrap

_OPENING = """
import os, signal, sys, threading, time
import lifeguard

def make(name, **options):
    return lifeguard.Handle(name, lambda value: print(value, flush=True), name=name, **options)

def call_in_thread(handle, cancellable=True, daemon=True):
    entered, stop = threading.Event(), threading.Event()
    def call():
        with handle.lease(on_cancel=stop.set if cancellable else None):
            entered.set()
            stop.wait()
            print("call over", flush=True)
    threading.Thread(target=call, daemon=daemon).start()
    entered.wait()
    return stop
"""


def script(code):
    return _OPENING + textwrap.dedent(code)


# SIGTERM comes during the first of many destructors.
DESTROYS_IN_A_LOOP = """
    import gc
    def save(_):
        signal.raise_signal(signal.SIGTERM), time.sleep(0.1), print("saved")
    a = make("a")
    while True:
        each = lifeguard.Handle(1, save, owner=a, warn=False)
        {end}
"""
ENDS = {
    "closed": "each.close()",
    "dropped": "del each",
    "collected": "each = [each]; each.append(each); del each; gc.collect()",
}
