"""What only the collector closed, reaped or removed.

Python warns of each with a ResourceWarning, which is ignored unless a filter asks for it. So a
watch puts such a filter first. A warning then goes on to wherever it would have gone without that
filter, but is not raised as an error, which would hit whatever code the collector had interrupted.
"""

import functools
import re
import subprocess
import warnings
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from traceback import walk_stack
from typing import Any

from ..._core.collector import in_pass
from ..._platform.stdlib import get_frame, intercept_warnings, warning_filters, warning_recorder
from .._recorder import Account
from .._stack import USER, author, author_of
from . import births
from .births import Birth
from .kind import Census, Key, Thing
from .options import Options

OF_UNKNOWN_AGE = "found by the collector, and made at some earlier time"
_ANY_TEXT = re.compile("|lifeguard", re.IGNORECASE)  # so that it equals no filter of the user's
_FILTER = ("always", _ANY_TEXT, ResourceWarning, None, 0)

# With where warnings were recorded when each began. Any thread and the collector may read it.
_listeners: dict["Droppable[Any]", object] = {}


class Droppable(Census[Key]):
    """A kind whose things warn when they are dropped."""

    when_dropped = "closed only by the collector"

    def __init__(self, options: Options) -> None:
        self._drops: deque[Thing] = deque()
        self._dropped: dict[object, Thing] = {}
        self._latest: Account | None = None
        super().__init__(options)

    def identify(self, warning: warnings.WarningMessage) -> tuple[str, Birth] | None:
        """The name and birth of what was dropped, if a hook saw it made."""
        raise NotImplementedError

    def hear(self, name: str, birth: Birth | None, detail: str = "") -> None:
        thing = Thing(birth or object(), name, birth, detail or self.when_dropped, is_final=True)
        self._drops.append(thing)

    def begin(self) -> None:
        """The filters may have been replaced since the last time."""
        _install()
        _listeners[self] = warning_recorder()
        if warning_filters()[:1] != [_FILTER]:
            warnings.filterwarnings("always", _ANY_TEXT.pattern, ResourceWarning)

    def look(self, account: Account | None) -> None:
        super().look(account)
        self._latest = account or self._latest
        while self._drops and self._latest is not None and not self._latest.judged:
            thing = self._drops.popleft()
            thing.charge(self._latest)
            self._dropped.setdefault(thing.key, thing)

    def things(self) -> Iterable[Thing]:
        present = list(super().things())
        if not self._dropped:
            return present
        listed = {thing.birth for thing in present}  # a dropped child may still be running
        return present + [thing for thing in self._dropped.values() if thing.key not in listed]

    def forget(self, thing: Thing) -> None:
        super().forget(thing)
        self._dropped.pop(thing.key, None)

    def stop(self) -> None:
        _listeners.pop(self, None)
        if not _listeners:
            with suppress(ValueError):
                warning_filters().remove(_FILTER)


def listeners(kind: str) -> list[Droppable[Any]]:
    """Those who are to hear of a drop now. None are if the code is testing for the warning."""
    if not _listeners:  # also once finalization has cleared this module's globals
        return []
    recorder = warning_recorder()
    return [
        listener
        for listener, outer in list(_listeners.items())
        if listener.name == kind and (recorder is outer or not _is_expected())
    ]


def _is_expected() -> bool:
    """Whether a function of the user's that is running, other than a finalizer, names it."""
    return any(
        "ResourceWarning" in frame.f_code.co_names
        and frame.f_code.co_name != "__del__"
        and author_of(frame) is USER
        for frame, _ in walk_stack(get_frame(1))
    )


@functools.cache
def _install() -> None:
    intercept_warnings(_take)


def _take(warning: warnings.WarningMessage) -> bool:
    """Returns whether the warning is to go no further."""
    if not issubclass(warning.category, ResourceWarning) or not _listeners:
        return False
    text = str(warning.message)
    heard = listeners(_kind_of(warning.source, text))
    for listener in heard:
        if (known := listener.identify(warning)) is not None:
            listener.hear(*known)
        elif in_pass():  # the line that the collector interrupted would only mislead
            listener.hear(text, None, OF_UNKNOWN_AGE)
        else:
            birth = births.note()
            if not any(author(code.co_filename) is USER for code, _, _ in birth.origin.stack):
                birth.origin.stack = ()  # and so would the one that runs an event loop
            listener.hear(text, birth, "dropped at this line" if birth.origin.stack else "")
    filters = [
        each
        for each in warning_filters()
        if issubclass(warning.category, each[2]) and (each[1] is None or each[1].match(text))
    ]
    if filters[:1] != [_FILTER]:
        return False
    action = next((each[0] for each in filters if each != _FILTER), "default")
    if action == "error" and not heard:
        raise warning.category(text)
    return action in ("error", "ignore")


def _kind_of(source: object, text: str) -> str:
    if isinstance(source, subprocess.Popen):
        return "children"
    if text.startswith("Implicitly cleaning up"):
        return "temp"
    frames = (frame for frame, _ in walk_stack(get_frame(1)))
    if any(frame.f_globals.get("__name__") == in_pass.__module__ for frame in frames):
        return "handles"  # the core is warning of a handle, which the recorder judges
    return "fds"
