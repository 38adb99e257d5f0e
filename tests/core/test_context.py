"""What the collector runs must not write to the context that it interrupted."""

import sys
from contextvars import ContextVar

import pytest

import lifeguard
from tests.children import run, run_clean

variable = ContextVar("variable", default="unset")

# A collector pass is placed at each allocation of a `ContextVar.set` in turn.
INSIDE_A_WRITE = """
    import contextvars, gc, logging, sys, lifeguard
    variables = [contextvars.ContextVar(str(n)) for n in range(6)]
    db, scribble = lifeguard.Handle(1, None), lambda *_: variables[1].set(object())

    class Finalizer:
        def __init__(self, function):
            self.function = function
        def __del__(self):
            self.function()

    class Scribbler(logging.StreamHandler):
        emit = scribble

    def cancel_a_lease():
        with db.lease(on_cancel=scribble):
            db.cancel()

    def audit():
        with lifeguard.audit.no_leaks():
            pass

    logging.getLogger("lifeguard").addHandler(Scribbler())
    failing = lambda: lifeguard.Handle(0, lambda value: 1 / value, warn=False)
    garbage = {
        "handle": lambda: lifeguard.Handle(1, id, warn=False),
        "destructor that writes": lambda: lifeguard.Handle(1, scribble, warn=False),
        "close in a finalizer": lambda: Finalizer(lifeguard.Handle(1, scribble).close),
        "hook": lambda: Finalizer(cancel_a_lease),
        "log handler": lambda: Finalizer(failing().close),
        "call": lambda: Finalizer(lambda: lifeguard.call(db, id)),
        "adopt": lambda: Finalizer(lambda: lifeguard.adopt(object).close()),
        "audit": lambda: Finalizer(audit),
        "control": lambda: Finalizer(scribble),
    }[sys.argv[1]]
    lifeguard.audit, [each.set(object()) for each in variables]
    gc.collect(), gc.freeze()
    with lifeguard.deadline(None):
        for offset in list(range(1, 12)) * 5:
            gc.collect(0), gc.set_threshold(10_000)
            cycle = [garbage()]
            cycle.append(cycle)
            del cycle
            gc.set_threshold(gc.get_count()[0] + offset)
            for _ in range(8):
                variables[0].set(object())
                [[each.get()] for each in variables]
    gc.collect()
"""
WAYS = ["handle", "destructor that writes", "close in a finalizer", "hook", "log handler"]


@pytest.mark.parametrize("garbage", [*WAYS, "call", "adopt", "audit"])
def test_a_collection_inside_a_write_to_the_context_does_not_crash(garbage):
    assert run_clean(INSIDE_A_WRITE, garbage, env={"PYTHONMALLOC": "debug"}) == []


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="it collects only between instructions")
def test_control_a_finalizer_that_writes_to_the_context_crashes():
    assert run(INSIDE_A_WRITE, "control", env={"PYTHONMALLOC": "debug"}).returncode not in (0, 1)


def test_a_destructor_and_a_hook_see_the_context_and_leave_it_alone():
    def look_and_write(*_):
        with lifeguard.deadline(None) as request:
            seen.append((variable.get(), request.cancelled))
        variable.set("theirs")

    seen, token = [], variable.set("ours")
    handle = lifeguard.Handle(1, look_and_write)
    with lifeguard.deadline(None) as request, handle, handle.lease(on_cancel=look_and_write):
        request.cancel()
    assert (seen, variable.get()) == ([("ours", False)] * 2, "ours")
    variable.reset(token)
