"""Shutting down in order on SIGTERM, by default.

Once a handle has a destructor, and if the program has left SIGTERM alone, a handler runs the exit
on the main thread and then dies by the signal. It raises nothing, as a pool's worker would catch
that and go on. So the code that it interrupted never continues, and any lease which that code holds
would never end. The handler therefore lets the main thread go on until it holds none, or the exit's
time is up. It looks again each time the backstop repeats the signal, and as the main thread
releases a lease or returns from a finalizer.

Whatever happens here, the backstop ends the process in the end. Without one, nothing is installed:
a main thread in native code would then outlive the signal.
"""

import atexit
import signal
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from weakref import ref

from .._gate import gate
from .._gate.holder import Holder
from .._gate.terms import ALONE, Reentered
from .._platform.backstop import backstop
from .._platform.interrupts import always
from .._platform.stdlib import (
    get_c_handler,
    get_ident,
    get_python_handler,
    in_forked_child,
    main_thread_ident,
    set_c_handler,
    set_python_handler,
)
from .._platform.timer import Later, timer
from .cancel import cancel_each
from .close import run_close
from .collector import in_collector
from .exit import afterwards, exiting, run_exit, skip_teardown, time_to_die
from .handlers import Handler, repeat_after_finalizer
from .node import Node
from .process import process

_POLL, _MOMENT = 0.1, 1.0  # seconds


class _State:
    def __init__(self) -> None:
        self.default = Handler(lambda _: _on_sigterm())
        self.start()

    def start(self) -> None:
        self.refused: object = None  # the program's own handler, held weakly if it can be
        self.is_looking = False
        self.holders: dict[object, Holder] = {}  # seen on the main thread since the signal
        self.guard: int | None = None  # the address of the backstop's C handler
        process.before_destructors = None if backstop is None else _consider


def is_default(handler: object) -> bool:
    return handler is _state.default


def _consider() -> None:
    """Called as a handle with a destructor is made, until the default has been installed once."""
    theirs = get_python_handler(signal.SIGTERM)
    if theirs == signal.SIG_DFL:
        _install()
    elif not (isinstance(_state.refused, ref) and _state.refused() is theirs):
        # A server puts SIG_DFL back when it stops, and then sends itself the signal again. If its
        # handler is freed by that, it is our turn.
        with suppress(TypeError):
            _state.refused = ref(theirs, lambda _: _consider())


def _install() -> None:
    assert backstop is not None
    process.before_destructors = None
    if get_c_handler(signal.SIGTERM) or exiting():  # C code has a handler of its own
        return
    try:
        backstop.guard(signal.SIGTERM, main_thread_ident())
    except OSError:  # out of timers
        return
    _state.guard = get_c_handler(signal.SIGTERM)
    if get_ident() == main_thread_ident():
        _install_on_main()
    else:  # only the main thread can give Python a handler, and it may be asleep
        backstop.call_on_main(_install_on_main)
        _stand_in_for_main()


def _awaits_main() -> bool:
    is_guarded = _state.guard is not None and get_c_handler(signal.SIGTERM) == _state.guard
    return is_guarded and get_python_handler(signal.SIGTERM) == signal.SIG_DFL


def _install_on_main() -> None:
    if _awaits_main():
        try:
            set_python_handler(signal.SIGTERM, _state.default)
        except ValueError:  # a subinterpreter gets no signals
            set_c_handler(signal.SIGTERM, None)
        _state.default.guard(signal.SIGTERM)


def _stand_in_for_main() -> None:
    assert backstop is not None
    if not _awaits_main():
        return
    if backstop.waited() is None:
        timer.watch(Later(_stand_in_for_main), monotonic() + _POLL)
    else:
        atexit.register(signal.pause)  # should the main thread wake, and get to its end first
        _shut_down_and_die()


def _on_sigterm() -> None:
    assert backstop is not None
    if backstop.waited() is None:  # it has been put back, or another handler has called this one
        set_python_handler(signal.SIGTERM, _state.default)
        _state.default.guard(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        return
    if _die not in afterwards:
        afterwards.insert(0, _die)  # in case the program ends first
    if exiting() and not process.halted:
        backstop.hush()
    elif not _state.is_looking:  # a look can take longer than the next reminder
        always(_look, partial(setattr, _state, "is_looking", False))


def _look() -> None:
    _state.is_looking = True
    with suppress(Reentered):  # the backstop will call again
        gate.mark([], ALONE)  # raises if this has interrupted the twin, as the exit itself would
        if not _must_go_on():
            _shut_down_and_die()


def _must_go_on() -> bool:
    """Whether the main thread is in the middle of something that the exit should wait for."""
    if process.halted or _time_left() <= 0:
        return False
    held = list(filter(_is_held_here, gate.nodes()))
    called, moment = [node for node in held if node.calls()], min(_MOMENT, time_to_die() / 2)
    if len(_state.holders) > 1 and _time_left() <= time_to_die() - moment:
        # Tasks whose leases overlap may never leave a gap, unless new ones are refused.
        run_close(called, ALONE, False, False, inf)
    if _time_left() <= moment:  # or the resource would be abandoned
        cancel_each(called)
    # Only now, as a watch is used up by any release, such as that of a hook which has just run.
    held = list(filter(_is_held_here, held))
    for node in held:
        gate.watch(node, _state, partial(_on_release, node))
    if in_collector():
        repeat_after_finalizer(signal.SIGTERM)
    return bool(held) or in_collector()


def _is_held_here(node: Node) -> bool:
    """Whether the main thread has a lease on it, or a place in its lock."""
    me = gate.current_holder().thread
    holders = [holder for holder, _, _ in node.leases()]
    holders += [] if node.lock is None else node.lock._holders()
    here = [holder for holder in holders if holder is not None and holder.thread == me]
    for holder in here:
        _state.holders[id(holder.task), id(holder.greenlet)] = holder
    return bool(here)


def _time_left() -> float:
    assert backstop is not None
    return time_to_die() - (backstop.waited() or 0.0)


def _on_release(node: object) -> None:
    if get_ident() == main_thread_ident():
        _on_sigterm()
    else:
        gate.watch(node, _state, partial(_on_release, node))


def _shut_down_and_die() -> None:
    assert backstop is not None
    backstop.hush()
    try:
        run_exit(_time_left())
    finally:
        _die()


def _die() -> None:
    assert backstop is not None
    skip_teardown()
    backstop.end_process(signal.SIGTERM)


def _start_again() -> None:
    """A forked child has no destructor to run, until it makes a handle of its own."""
    if _awaits_main() or get_python_handler(signal.SIGTERM) is _state.default:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _state.start()


_state = _State()
in_forked_child(_start_again)
