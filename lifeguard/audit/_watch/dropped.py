"""Files and sockets that only the collector closed.

Python warns of each with a ResourceWarning, which is ignored unless a filter asks for it. So a
watch puts such a filter first, and takes the warnings that pass because of it.
"""

import functools
import re
import warnings
from collections.abc import Callable
from contextlib import suppress

from ..._platform.stdlib import intercept_warnings, warning_filters, warning_recorder
from . import fd_births, fd_names
from .births import Birth
from .holders import held_by

_UNCLOSED = re.compile(r"unclosed (file|<|database|event loop|transport)", re.IGNORECASE)
_FILTER = ("always", _UNCLOSED, ResourceWarning, None, 0)

# Each is given the name and birth of what was dropped, on any thread and inside the collector.
_listeners: dict[Callable[[str, Birth], object], object] = {}


def listen(listener: Callable[[str, Birth], object]) -> None:
    """Call again whenever the filters may have been replaced."""
    _install()
    _listeners[listener] = warning_recorder()
    if not warning_filters() or not is_our_filter(warning_filters()[0]):
        warnings.filterwarnings("always", _UNCLOSED.pattern, ResourceWarning)


def stop(listener: Callable[[str, Birth], object]) -> None:
    _listeners.pop(listener, None)
    if not _listeners:
        with suppress(ValueError):
            warning_filters().remove(_FILTER)


def is_our_filter(item: object) -> bool:
    return item == _FILTER


def report(name: str, birth: Birth) -> None:
    for listener, recorder in list(_listeners.items()):
        if recorder is warning_recorder():  # or else the code is testing for that very warning
            listener(name, birth)


@functools.cache
def _install() -> None:
    intercept_warnings(_take)


def _take(warning: warnings.WarningMessage) -> bool:
    if warning.category is not ResourceWarning or not _UNCLOSED.match(str(warning.message)):
        return False
    # The descriptor is still open. An event loop or a transport is known by its nearest one.
    fds = (fd_names.fd_of(value) for value in held_by([warning.source], deepest=4))
    if _listeners and (fd := next((fd for fd in fds if fd is not None), None)) is not None:
        with suppress(OSError):
            if (birth := fd_births.birth_of(fd, fd_births.path_of(fd))) is not None:
                name = fd_names.name_of(fd)
                report("event loop" if "event loop" in str(warning.message)[:20] else name, birth)
    deciding = (each for each in warning_filters() if issubclass(ResourceWarning, each[2]))
    return is_our_filter(next((f for f in deciding if not f[1] or f[1] == _UNCLOSED), None))
