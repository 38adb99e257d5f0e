"""Breaking in on an operation at each of its lines in turn.

Nothing may be destroyed twice or early, no lock may be left held, and nothing may hang. If the tree
was closed, the last lease out must finish the job; if not, a later close, a shutdown or the exit
must. Only a RecursionError may leave a closed tree to those too.

What an interrupt does depends on the handlers above it, so the slow tests try KeyboardInterrupt
once for each stack of three frames. Without `--frames`, it comes each time a line runs.
"""

import atexit
import dis
import faulthandler
import gc
import os
import signal
import sys
import traceback
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import get_ident

import lifeguard
from lifeguard import CallCancelledError, ClosedError, DestroyError
from lifeguard._gate import gate, invariants
from lifeguard._gate.twin import transition as twin_transition
from tests.waiting import LIMIT, in_thread

from .failure import Failure, in_fork, soon
from .operations import OPERATIONS, Stage, on_another_thread
from .patching import find

_PACKAGE = str(Path(lifeguard.__file__).parent)
_STACK = sys.getrecursionlimit()
_AMPLE = 70  # frames, for any operation


def interrupt(stage):
    def raise_interrupt():
        raise KeyboardInterrupt

    return raise_interrupt


def interrupt_within_lines(stage):
    """Interrupt as each built-in function returns, which is where CPython looks for a signal."""
    return interrupt(stage)


def recursion_error(stage):
    """Fail one call. `on_every_short_stack` also fails the clean-up that follows."""

    def raise_recursion_error():
        raise RecursionError

    return raise_recursion_error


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

    def suspended(lease):
        with lease as resource:
            try:
                yield
            finally:
                resource.call()

    garbage = [handle.lease(handoff=True) for handle in stage.handles if not handle.closed]
    garbage.append(suspended((own := stage.handle("generator's")).lease(handoff=True)))
    own.close(wait=False)
    on_another_thread(garbage[-1].__next__)
    # A free-threaded interpreter leaves what is merely dropped to the thread that made it.
    stage.meanwhile.append(_collector(garbage))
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
    each.__name__: each
    for each in (*_INTERRUPTS, recursion_error, collect_handles, collect_leases, *_CLOSERS, fork)
}
_EVENTS = {interrupt_within_lines: "c_return", recursion_error: "call"}  # the rest come at a line


class _Tracer:
    """Calls `intrude` at one event of some kind in lifeguard's code, counting from 0."""

    def __init__(self, kind, index, intrude):
        self.kind = kind
        self.index = index
        self.intrude = intrude
        self.stacks = []  # of each event so far, if there is no index
        self.count = 0
        self.place = None

    def start(self):
        sys.setprofile(self if self.kind == "c_return" else None)
        sys.settrace(self if self.kind in ("call", "line") else None)

    def stop(self):
        sys.settrace(None)
        sys.setprofile(None)

    def __call__(self, frame, event, argument):
        code = frame.f_code
        if not code.co_filename.startswith(_PACKAGE) or code.co_name == "require_stack":
            return None
        if event == self.kind and not (_is_known_gap(frame) or _is_no_instruction(frame)):
            self.count += 1
            if self.index is None:
                self.stacks.append(_stack_of(frame))
            elif self.count > self.index:
                self.place = f"{Path(code.co_filename).name}:{frame.f_lineno} in {code.co_name}"
                self.stop()
                self.intrude()
        return self


def _stack_of(frame):
    places = [(each.f_code, line) for each, line in traceback.walk_stack(frame)]
    return tuple(place for place in places if place[0].co_filename.startswith(_PACKAGE))


def _is_known_gap(frame):
    """The places where docs/limits.md says what an interrupt costs."""
    code = frame.f_code
    if code.co_qualname == "BaseLock.__exit__":  # in the twin, before its `try`
        return frame.f_lineno <= code.co_firstlineno + 2
    return code.co_qualname.startswith("Status.")  # it is part of the destructor


def _is_no_instruction(frame):
    """A line with only `try:` lies outside the blocks around it, but no signal is handled there."""
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap["NOP"]


@contextmanager
def _others_run_before_a_sleep(stage):
    waiter = find("Waiter")
    sleep = waiter.sleep

    def let_others_run_and_sleep(self, seconds):
        if get_ident() == stage.thread:
            sys.setrecursionlimit(2 * _STACK)
            stage.let_others_run()
            sys.setrecursionlimit(_STACK)
        sleep(self, seconds)

    waiter.sleep = let_others_run_and_sleep
    try:
        yield
    finally:
        waiter.sleep = sleep


def _by_close(stage):
    for handle in stage.handles:
        with suppress(DestroyError):
            handle.close(timeout=5)


def _by_shutdown(stage):
    abandoned = lifeguard.shutdown().abandoned
    stage.require(not abandoned, f"shutdown abandoned {abandoned}")


def _by_exit(stage):
    atexit._run_exitfuncs()


def _with_room(frames, function):
    """Call a function when only so many frames are left."""

    def dive():
        try:
            left = dive()
        except RecursionError:
            return 0
        if left == frames:
            try:
                function()
            except BaseException as error:
                errors.append(error)
        return left + 1

    errors = []
    dive()
    if errors:
        raise errors.pop()


def _attempt(stage, function, tracer, *, expected, pin_traceback):
    """Returns whether the function ran to its end."""
    stage.thread = get_ident()
    try:
        try:
            tracer.start()
            function()
        finally:
            tracer.stop()
    except expected as error:
        stage.let_others_run()
        if lifeguard.ACCELERATED:  # even while the traceback lives
            stage.require(not any(h.leases for h in stage.handles), "a lease was left behind")
        if pin_traceback:
            sys.last_value = error
        else:
            traceback.clear_frames(error.__traceback__)  # frees locals in another order
        return False
    return True


def _check_invariants():
    """One of lifeguard's threads may be running a destructor that had to wait for its lock:

        the check   lists a node's dependants
        the thread  destroys one of them
        the check   finds that this one has no edge

    The twin's mutex keeps that thread out. Nothing here can keep it out of the C gate, so there a
    look counts only if the graph stood still meanwhile.
    """
    if not lifeguard.ACCELERATED:
        return twin_transition.adds(lambda: invariants.check(gate.nodes()))()
    while True:
        before = _states()
        try:
            return invariants.check(gate.nodes())
        except AssertionError:
            if _states() == before:
                raise


def _states():
    return [
        (node, node.state, node.leases(), node.lock and (node.lock._holders(), node.lock._waiting))
        for node in gate.nodes()
    ]


def _break_in(name, intruder, index, finish, room=None):
    """Returns the tracer."""
    faulthandler.register(signal.SIGALRM, chain=True)  # a hang shows where it is, and is fatal
    signal.alarm(2 * LIMIT)
    stage = Stage()
    raises = {recursion_error: RecursionError, **dict.fromkeys(_INTERRUPTS, KeyboardInterrupt)}
    error, reported = raises.get(intruder), []

    def unraisable(event):
        """Python reports an error in a finalizer, and goes on."""
        reported.append(event.exc_type)

    sys.unraisablehook = unraisable
    script = OPERATIONS[name](stage)
    function = next(script) if room is None else partial(_with_room, room, next(script))
    kind = _EVENTS.get(intruder, "line") if room is None else None
    tracer = _Tracer(kind, index, intruder(stage))
    expected = error or ((ClosedError, CallCancelledError) if intruder in _CLOSERS else ())
    at_exit = finish is _by_exit
    attempt = partial(_attempt, stage, function, tracer, expected=expected, pin_traceback=at_exit)
    try:
        with _others_run_before_a_sleep(stage):
            has_ended = on_another_thread(attempt) if stage.on_a_new_thread else attempt()
        if has_ended and tracer.place and error is KeyboardInterrupt:
            stage.require(reported, "Ctrl-C was swallowed")
        stage.let_others_run()
        with suppress(expected):
            next(script, None)
        if not (tracer.place or error):
            tracer.intrude()  # in case the operation ended first
        if stage.root.closed and not at_exit and error is not RecursionError:
            unaided = soon(lambda: stage.root.destroyed)
            stage.require(unaided, "the last lease out did not finish the job")
        _check_invariants()
        finish(stage)
    except Exception:
        stage.require(False, traceback.format_exc())
    stage.require(set(reported) <= {error}, f"ignored: {reported}")
    stage.balance()
    if stage.violations:
        where = f"{intruder.__name__} at event {index} of {name} ({tracer.place})"
        where = where if room is None else f"{name} with room for {room} frames"
        raise Failure(f"{where}: " + "; ".join(stage.violations))
    return tracer


def at_every_line(names, intruder, *, frames=None, within="", then_exit=False):
    """Returns how many places it broke in at.

    With `frames`, it passes over an event if one with the same innermost frames has been tried.
    With `within`, it passes over those outside that folder of the package.
    With `then_exit`, the process exits as if nothing had caught the interrupt.
    """
    intruder, tried, places = INTRUDERS[intruder], set(), 0
    for name in names:
        _break_in(name, intruder, None, _by_close)  # a first run may fill caches
        for index, stack in enumerate(_break_in(name, intruder, None, _by_close).stacks):
            is_within = stack[0][0].co_filename.startswith(os.path.join(_PACKAGE, within))
            if is_within and (frames is None or stack[:frames] not in tried):
                tried.add(stack[:frames])
                places += 1
                if then_exit:
                    in_fork(lambda n=name, i=index: _break_in(n, intruder, i, _by_exit).place)
                else:
                    _break_in(name, intruder, index, _by_shutdown if index % 2 else _by_close)
    return places


def on_every_short_stack(names):
    """Run each operation with room for no frame, for one, and so on. Returns the number of runs."""
    for name in names:
        for room in range(_AMPLE):
            _break_in(name, recursion_error, None, _by_close, room)
    return len(names) * _AMPLE
