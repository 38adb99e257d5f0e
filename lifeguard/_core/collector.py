"""Work that starts because a handle or a lease was dropped.

The collector calls weak reference callbacks before finalizers. Acting in the callback would destroy
a resource under the `finally` block of a generator in the same garbage, so the work waits for the
end of the pass.

That takes `gc.callbacks`, but a Python function there would swallow any Ctrl-C that arrives during
any pass of the program. So both callbacks are `setattr`, which is C. They are called with the phase
("start" or "stop") and a dict that is new each time.
"""

import ctypes
import gc
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from .atomic import always
from .state import here


class _Latest:
    """The dict of the latest phase on any thread: both names are the same slot."""

    __slots__ = ("start",)
    start: object


class _Mine(threading.local):
    """The dicts of this thread's latest start and stop."""

    start: object = None
    stop: object = None


class _PutOff:
    """A chore in a list stored as `_mine.stop`, which the end of the pass replaces."""

    def __init__(self, chore: Callable[[], object]) -> None:
        self._chore = chore

    def __del__(self) -> None:
        _collect(self._chore)


_Latest.stop = vars(_Latest)["start"]  # type: ignore[attr-defined]
_latest, _mine = _Latest(), _Mine()
_latest.start = object()
gc.callbacks.extend([partial(setattr, _latest), partial(setattr, _mine)])


def in_collector() -> bool:
    """Whether this thread may have been interrupted at an arbitrary line, and must not block."""
    return here.collecting or _mine.start is _latest.start


def as_collector(function: Callable[..., object], *args: Any) -> None:
    """Call a function now or, during a collector pass on this thread, when that pass ends."""
    chore = partial(function, *args)
    if _mine.start is not _latest.start:
        _collect(chore)
    elif isinstance(_mine.stop, list):
        _mine.stop.append(_PutOff(chore))
    else:
        _mine.stop = [_PutOff(chore)]


def _collect(chore: Callable[[], object]) -> None:
    # One destructor can drop the next handle of a long chain, so these queue up and do not nest.
    here.drops.append(chore)
    if not here.collecting:
        always(partial(keeping_errno, _work_off_drops), _stop_collecting)


def _work_off_drops() -> None:
    failure = None
    while here.drops:
        here.collecting = True
        try:
            here.drops.pop()()
        except BaseException as error:
            failure = failure or error
        here.collecting = False
    if failure is not None:
        raise failure


def _stop_collecting() -> None:
    here.collecting = False


def keeping_errno(chore: Callable[[], object]) -> None:
    """Run a chore that may have come between a foreign call and the check of its errno."""
    holders = [ctypes, *filter(None, [sys.modules.get("_cffi_backend")])]
    saved = [holder.get_errno() for holder in holders]
    try:
        chore()
    finally:
        for holder, errno in zip(holders, saved, strict=True):
            holder.set_errno(errno)
