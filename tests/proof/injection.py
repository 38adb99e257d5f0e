"""Breaking in on an operation at each of its lines in turn, with Ctrl-C or with the collector.

Nothing may be destroyed twice or early. If the tree was closed, the last lease out must finish the
job; if not, a later close, a shutdown or the exit must.
"""

import atexit
import gc
import signal
import sys
import traceback
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import lifeguard
from lifeguard import ClosedError, DestroyError
from tests.waiting import in_thread

from .failure import Failure, in_fork, soon
from .operations import OPERATIONS, Stage, on_another_thread

_PACKAGE = str(Path(lifeguard.__file__).parent)


def interrupt(stage):
    def raise_interrupt():
        raise KeyboardInterrupt

    return raise_interrupt


def interrupt_within_lines(stage):
    """Interrupt as each built-in function returns, which is where CPython looks for a signal."""
    return interrupt(stage)


def _collector(garbage):
    """A function that drops what a list holds, as part of a cycle, and collects it."""

    def collect():
        cycle = [*garbage]
        cycle.append(cycle)
        garbage.clear()
        del cycle
        gc.collect(0)

    return collect


def collect_handles(stage):
    """Collect a child and a share of each open handle."""
    garbage = []
    for handle in [handle for handle in stage.handles if not handle.closed]:
        child = stage.handle(f"{handle.name}'s child", owner=handle, **stage.options)
        garbage += [child, handle.share()]
    return _collector(garbage)


def collect_leases(stage):
    """Collect a lease on each open handle, and a generator whose `finally` still needs one."""

    def suspended():
        with stage.handle("generator's").lease() as resource:
            try:
                yield
            finally:
                resource.call()

    garbage = [handle.lease(handoff=True) for handle in stage.handles if not handle.closed]
    garbage.append(suspended())
    on_another_thread(garbage[-1].__next__)
    stage.meanwhile.append(garbage.clear)
    return _collector(garbage)


def close_in_finalizer(stage):
    """Collect an object whose `__del__` closes the tree, as many a binding's does."""

    class Binding:
        def __del__(self):
            with suppress(DestroyError):
                stage.root.close()

    return _collector([Binding()])


def close_in_signal_handler(stage):
    """Close the tree from code that may block, but must not wait for the code it interrupted."""

    def handler():
        stage.meanwhile[:] = [in_thread(other).result for other in stage.meanwhile]
        with suppress(DestroyError):
            stage.root.close(timeout=5)

    return handler


def fork(stage):
    """Fork on another thread. The child must be able to use the Lock, and destroy only its own."""

    def in_child():
        signal.alarm(20)
        stage.libraries.clear()
        before = len(stage.events)
        with stage.handle("own", **stage.options).lease():
            _by_close(stage)
        atexit._run_exitfuncs()
        return stage.events[before:]

    def fork_and_check():
        stage.require(in_fork(in_child) == ["own"], "wrong destructors after fork")

    return partial(on_another_thread, fork_and_check)


_INTERRUPTS = (interrupt, interrupt_within_lines)
_CLOSERS = (close_in_finalizer, close_in_signal_handler)
INTRUDERS = {
    each.__name__: each for each in (*_INTERRUPTS, collect_handles, collect_leases, *_CLOSERS, fork)
}


class _Tracer:
    """Calls `intrude` at the given event of some kind in lifeguard's code, counting from 0."""

    def __init__(self, stage, kind, index, intrude):
        self.stage = stage
        self.kind = kind
        self.left = index
        self.intrude = intrude
        self.place = None

    def start(self):
        sys.setprofile(self if self.kind == "c_return" else None)
        sys.settrace(self)

    def stop(self):
        sys.settrace(None)
        sys.setprofile(None)

    def __call__(self, frame, event, argument):
        code = frame.f_code
        if not code.co_filename.startswith(_PACKAGE):
            return None
        if event == self.kind and not _is_known_gap(frame):
            self.left -= 1
            if self.left == -1:
                self.place = f"{Path(code.co_filename).name}:{frame.f_lineno} in {code.co_name}"
                self.intrude()
        if event == "line" and code.co_name == "sleep" and "ring" in frame.f_locals:
            self.stage.let_others_run()
        return self


def _is_known_gap(frame):
    """The two lines before the `try` of `Lock.__exit__`, which no Python code can protect."""
    code = frame.f_code
    return code.co_qualname == "Lock.__exit__" and frame.f_lineno <= code.co_firstlineno + 2


def _by_close(stage):
    for handle in stage.handles:
        with suppress(DestroyError):
            handle.close(timeout=5)


def _by_shutdown(stage):
    abandoned = lifeguard.shutdown().abandoned
    stage.require(not abandoned, f"shutdown abandoned {abandoned}")


def _by_exit(stage):
    atexit._run_exitfuncs()


def _attempt(stage, function, tracer, *, expected, pin_traceback):
    """Returns whether the function ran to its end."""
    try:
        tracer.start()
        function()
    except expected as error:
        tracer.stop()
        stage.let_others_run()
        if lifeguard.ACCELERATED:  # even while the traceback lives
            stage.require(not any(h.leases for h in stage.handles), "a lease was left behind")
        if pin_traceback:
            sys.last_value = error
        else:
            traceback.clear_frames(error.__traceback__)  # frees locals in another order
        return False
    finally:
        tracer.stop()
    return True


def _break_in(name, intruder, line, finish):
    """Returns whether the operation has that many lines."""
    stage = Stage()
    sys.unraisablehook = lambda event: stage.require(False, f"ignored: {event.exc_value!r}")
    script = OPERATIONS[name](stage)
    function = next(script)
    kind = "c_return" if intruder is interrupt_within_lines else "line"
    tracer = _Tracer(stage, kind, line, intruder(stage))
    interrupts = intruder in _INTERRUPTS
    expected = KeyboardInterrupt if interrupts else ClosedError if intruder in _CLOSERS else ()
    at_exit = finish is _by_exit
    attempt = partial(_attempt, stage, function, tracer, expected=expected, pin_traceback=at_exit)
    try:
        if on_another_thread(attempt) if stage.on_a_new_thread else attempt():
            stage.require(not (tracer.place and interrupts), "Ctrl-C was swallowed")
        stage.let_others_run()
        with suppress(expected):
            next(script, None)
        if not (tracer.place or interrupts):
            tracer.intrude()  # in case the operation ended first
        if stage.root.closed and not at_exit:
            unaided = soon(lambda: stage.root.destroyed)
            stage.require(unaided, "the last lease out did not finish the job")
        finish(stage)
    except Exception:
        stage.require(False, traceback.format_exc())
    stage.balance()
    if stage.violations:
        where = f"{intruder.__name__} at event {line} of {name} ({tracer.place})"
        raise Failure(f"{where}: " + "; ".join(stage.violations))
    return tracer.place is not None


def at_every_line(name, intruder):
    """Returns how many places it broke in at."""
    finishes = [_by_close, _by_shutdown] if intruder == "interrupt" else [_by_close]
    for line in count():
        for finish in finishes:
            if not _break_in(name, INTRUDERS[intruder], line, finish):
                return line


def then_exit_at_every_line(name):
    """Interrupt, then exit as if nothing had caught it. Returns the number of places."""
    for line in count():
        if not in_fork(partial(_break_in, name, interrupt, line, _by_exit)):
            return line
