"""What keeps a transition whole in Python.

One mutex keeps other threads out. It cannot keep out what the interpreter runs on the same thread,
between any two instructions. For that there are two rules.

**A finalizer or signal handler that arrives during a transition may add, but not take away.** It
may lease and link to open nodes. Its releases and closes are postponed until the transition is
over. Anything else, and any wait for a lock, raises `Reentered`.

**A transition that Ctrl-C cuts short is run again if it takes something away,** so those are
written to be repeatable. One that adds is left half done, and is undone when the lease or handle is
dropped. A second interrupt, inside the repeat, may leak. None destroys early or twice.
"""

import os
from collections import deque
from collections.abc import Callable
from functools import partial, wraps
from typing import ParamSpec, TypeVar

from ..._platform import stdlib
from ..terms import Policy, Reentered, Wake

P = ParamSpec("P")
R = TypeVar("R")


class _Core:
    policy: Policy


core = _Core()


def set_policy(policy: Policy) -> None:
    core.policy = policy


class _Process:
    def __init__(self, generation: int) -> None:
        self.generation = generation
        self.pid = os.getpid()
        self.mutex, self.is_inside = stdlib.reentrant_mutex()
        self.postponed: dict[int, deque[Wake]] = {}  # by thread
        self.leases: dict[object, None] = {}  # all that are held, oldest first


_process = _Process(0)
_forks: list[None] = []  # one item for each fork in progress


def process() -> _Process:
    """A forked child can run finalizers before any at-fork handler, so each caller looks."""
    global _process
    if _forks and _process.pid != os.getpid():
        _process = _Process(_process.generation + 1)
        _forks.clear()
    return _process


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=partial(_forks.append, None), after_in_parent=_forks.pop, after_in_child=process
    )


def postpone(work: Wake) -> None:
    """Call `work` when this thread's transition is over."""
    process().postponed.setdefault(stdlib.get_ident(), deque()).append(work)


def let_go(*objects: object) -> None:
    """Keep objects until the transition is over, since freeing one can run a user's code."""
    postpone([*objects].clear)


def require_stack(frames: int) -> None:
    """Raise RecursionError now, and not halfway through."""
    if frames:
        require_stack(frames - 1)


def reentered() -> Reentered:
    return Reentered(
        "this finalizer or signal handler interrupted lifeguard's Python gate, and cannot wait "
        "for it; do the work on another thread, or install lifeguard with its C gate"
    )


def adds(function: Callable[P, R]) -> Callable[P, R]:
    """A transition that only adds or reads."""
    return _transition(function, function, repeat=False)


def changes(function: Callable[P, R]) -> Callable[P, R]:
    """A repeatable transition that takes something away, and whose answer cannot wait."""

    def refuse(*_: P.args, **__: P.kwargs) -> R:
        raise reentered()

    return _transition(function, refuse, repeat=True)


def removes(function: Callable[P, None]) -> Callable[P, None]:
    """A repeatable transition that takes something away, and has no answer."""

    def later(*args: P.args, **kwargs: P.kwargs) -> None:
        postpone(partial(run, *args, **kwargs))

    run = _transition(function, later, repeat=True)
    return run


def _transition(function: Callable[P, R], nested: Callable[P, R], repeat: bool) -> Callable[P, R]:
    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        here = process()
        if here.is_inside():
            return nested(*args, **kwargs)
        require_stack(8)
        try:
            here.mutex.acquire()
            result = function(*args, **kwargs)
            here.mutex.release()
            if here.postponed:
                _catch_up(here)
            return result
        except BaseException:
            if here.is_inside():
                try:
                    if repeat:
                        function(*args, **kwargs)
                finally:
                    here.mutex.release()
            _catch_up(here)
            raise

    return run


def _catch_up(here: _Process) -> None:
    """Run this thread's postponed work. What raises is tried once more, and stops no other."""
    thread, work = stdlib.get_ident(), None
    try:
        work = here.postponed.get(thread)
        here.postponed.pop(thread, None)
        while True:
            if not work:
                return
            work[0]()
            work.popleft()
    except BaseException:
        work = here.postponed.pop(thread, work)
        while work:
            try:
                work.popleft()()
            except BaseException:
                continue
        raise
