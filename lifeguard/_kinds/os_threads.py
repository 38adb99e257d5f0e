"""Whether a thread is really gone.

Before Python 3.13, `Thread.join` returns while the thread is still running its TLS destructors,
whose code may be in a library that is about to be unloaded. On Linux, /proc tells the truth.
"""

import os
import threading
from typing import NamedTuple

CAN_TELL = os.path.exists("/proc/thread-self/stat")


class OSThread(NamedTuple):
    """A thread's id and start time: ids are reused, but the pair is not."""

    directory: str
    started: str

    def is_gone(self) -> bool:
        try:
            return _started(self.directory) != self.started
        except (FileNotFoundError, ProcessLookupError):
            return True
        except OSError:  # out of file descriptors, say
            return not os.path.exists(self.directory)


def current() -> OSThread | None:
    """This thread, or None where its end cannot be seen."""
    try:
        # Not `get_native_id`, which differs if /proc belongs to another PID namespace.
        directory = f"/proc/{os.readlink('/proc/thread-self')}"
        return OSThread(directory, _started(directory)) if CAN_TELL else None
    except OSError:
        return None


def is_main() -> bool:
    """Whether this thread lasts as long as the process."""
    return CAN_TELL and threading.get_native_id() == os.getpid()


def _started(directory: str) -> str:
    with open(f"{directory}/stat", "rb", buffering=0) as stat:
        fields = stat.read().rpartition(b")")[2].split()
    return fields[19].decode() if fields else ""
