"""Work that starts because a handle or a lease was dropped.

Such work interrupts its thread at an arbitrary line, so it must not block. And during a collector
pass it must wait for the end of the pass: finalizers are still to run, and the `finally` block of a
generator in the same garbage has to see a live resource.

Knowing of a pass takes `gc.callbacks`, but a Python function there would swallow any Ctrl-C that
arrives during any pass of the program. So the callbacks are `setattr`, which is C. They are called
with the phase ("start" or "stop") and a dict that is new each time. This thread is in a pass if the
latest dict of all is the one that it was given with "start". To have work done at the end, we store
an object with a finalizer as this thread's `stop`, and the callback frees it by storing the dict.
"""

import ctypes
import gc
import os
import sys
from collections.abc import Callable
from contextvars import copy_context
from ctypes import get_errno, set_errno
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias
from warnings import warn

from .._gate import gate
from .._platform.interrupts import always, work_off
from .._platform.stdlib import ThreadLocal, get_frame, in_forked_child

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

# A function and its argument. The function can be run twice, and may return a warning's text.
_Work: TypeAlias = tuple[Callable[[Any], object], object]


class _Latest:
    """The dict of the latest phase: both names are the same slot."""

    __slots__ = ("start",)
    start: object


class _Mine(ThreadLocal):  # type: ignore[misc, valid-type]
    """The dicts of this thread's latest start and stop."""

    start: object = None
    stop: object = None


class _AfterPass:
    work: list[_Work] | None = None  # if Ctrl-C cuts `__init__` short

    def __init__(self, work: list[_Work]) -> None:
        self.work = work

    def __del__(self) -> None:
        if self.work:
            copy_context().run(as_collector, *self.work[0])  # `context.py` says why in a copy
            self.work.clear()


# `_anyones` is asked first: touching a thread's locals while they are being cleared leaks them.
_Latest.stop = vars(_Latest)["start"]  # type: ignore[attr-defined]
_latest, _anyones, _mine = _Latest(), SimpleNamespace(start=None), _Mine()
_latest.start = object()
gc.callbacks.extend(partial(setattr, each) for each in (_latest, _anyones, _mine))

# For each thread or greenlet that is doing such work, what it has still to do.
_queues: dict[object, list[_Work]] = {}
in_forked_child(_queues.clear)


def in_pass() -> bool:
    """Whether this thread is inside a collector pass."""
    return _anyones.start is _latest.start and _mine.start is _latest.start


def in_collector() -> bool:
    """Whether the caller may have interrupted an arbitrary line, and so must not block."""
    return in_pass() or (bool(_queues) and gate.current_holder().stack in _queues)


def as_collector(function: Callable[[Any], object], argument: object) -> None:
    """Call a function now; or after the pass, or the other such work, that the caller is in.

    If it returns text, that is given as a ResourceWarning at the line which was interrupted.
    """
    if _anyones.start is _latest.start and _mine.start is _latest.start:
        if not isinstance(_mine.stop, list):
            _mine.stop = []
        # Twice, since a Ctrl-C during the pass ends a finalizer before its first line.
        later = [(function, argument)]
        _mine.stop += [_AfterPass(later), _AfterPass(later)]
        return
    # One destructor can drop the next handle of a long chain, so these queue up and do not nest.
    me = gate.current_holder().stack
    if me in _queues:
        _queues[me].append((function, argument))
        return
    level = _users_level()
    # With no caller there is no errno to keep, and this thread's locals may be being cleared.
    errno, cffi = level and get_errno(), sys.modules.get("_cffi_backend")
    cffis_errno = cffi and cffi.get_errno()
    queue: list[_Work] = []
    try:
        _queues[me] = queue
        warning = function(argument)
        if type(warning) is str:
            warn(warning, ResourceWarning, level or 1)
        del _queues[me]
        if queue:
            _do_queued(me, queue)
    except BaseException:
        queue.append((function, argument))
        _do_queued(me, queue)
        raise
    if level:
        set_errno(errno)
    if cffi:
        cffi.set_errno(cffis_errno)


def _do_queued(me: object, queue: list[_Work]) -> None:
    def do(work: _Work) -> None:
        function, argument = work
        warning = function(argument)
        if type(warning) is str:
            warn(warning, ResourceWarning, _users_level() or 1)

    def do_all() -> None:
        _queues[me] = queue
        work_off(queue, do)

    while queue:  # a signal handler may add more, up to the moment when the queue is removed
        always(do_all, partial(_queues.pop, me, None))


def _users_level() -> int:
    """The `stacklevel` at which the caller's warning points outside lifeguard, or 0."""
    level = 2
    try:
        while get_frame(level).f_code.co_filename.startswith(_PACKAGE):
            level += 1
    except ValueError:
        return 0
    return level


def keeping_errno(work: Callable[[], object]) -> None:
    """Do work that may have come between a foreign call and the check of its errno."""
    holders = [ctypes, *filter(None, [sys.modules.get("_cffi_backend")])]
    saved = [holder.get_errno() for holder in holders]
    try:
        work()
    finally:
        for holder, errno in zip(holders, saved, strict=True):
            holder.set_errno(errno)
