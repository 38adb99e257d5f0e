"""Processes that a child of ours started and then abandoned. Only Linux is understood.

The system gives an orphan to another parent, so only something that it has inherited can show where
it came from. Adopting orphans would change what `wait` and `kill` do, and an environment variable
can be seen or cleared. So the mark is this process's id, in a limit that Linux has long ignored.
"""

import os
import re
import sys
from contextlib import suppress

from . import proc

if sys.platform != "win32":
    import resource

_RLIMIT_LOCKS = 10
_BASE = 1 << 30


class Orphans:
    def __init__(self) -> None:
        self._pid = 0
        self._mark = b""  # none if the limit cannot be set
        self._usage: object = None
        self._seen: set[str] = set()
        self._descendants: set[int] = set()

    def look(self, has_children: bool) -> set[int]:
        if self._pid != os.getpid():  # the first look, or the first in a forked child
            self._begin()
        if not self._mark:
            return set()
        usage, self._usage = self._usage, resource.getrusage(resource.RUSAGE_CHILDREN)
        if not (has_children or self._descendants or usage != self._usage):
            return set()  # no child has lived since the last look
        seen, self._seen = self._seen, _processes()
        self._descendants.update(int(pid) for pid in self._seen - seen if self._is_marked(pid))
        parents = {pid: parent for pid in self._descendants if (parent := _parent(pid)) is not None}
        self._descendants = set(parents)
        return {pid for pid, up in parents.items() if not self._is_marked(up)}

    def _begin(self) -> None:
        self._pid, self._mark, self._descendants = os.getpid(), b"", set()
        if sys.platform == "linux":
            with suppress(OSError, ValueError):
                most = resource.getrlimit(_RLIMIT_LOCKS)[1]
                resource.setrlimit(_RLIMIT_LOCKS, (_BASE + self._pid, most))
                self._usage, self._seen = resource.getrusage(resource.RUSAGE_CHILDREN), _processes()
                self._mark = rb"Max file locks +%d " % (_BASE + self._pid)

    def _is_marked(self, pid: int | str) -> bool:
        with suppress(OSError):
            return re.search(self._mark, proc.read("limits", pid)) is not None
        return False


def _processes() -> set[str]:
    return set(filter(str.isdigit, proc.system.listdir("/proc")))


def _parent(pid: int) -> int | None:
    """None if it has ended. Reaping an orphan is the system's job."""
    with suppress(OSError, ValueError):
        state, parent = proc.read("stat", pid).rpartition(b")")[2].split()[:2]
        return None if state in b"ZX" else int(parent)
    return None
