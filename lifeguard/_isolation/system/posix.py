"""Linux and macOS.

This calls `posix` and not `os` or `subprocess`, as gevent's versions of those need its main thread.
"""

import ctypes
import faulthandler
import fcntl
import mmap
import os
import posix
import select
import signal
import sys
from contextlib import suppress

from ..._platform.stdlib import unpatched
from .command import Command

_poll = unpatched("select", "poll")
_RING = (1).to_bytes(8, "little")
_FOR_EVER = 2e6  # seconds; more would overflow
_MFD_CLOEXEC = 1
_DUMP = signal.SIGUSR2


def _above_stdio(fd: int) -> int:
    """A daemon may have closed its standard streams, whose numbers a child would write to."""
    if fd > 2:
        return fd
    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        posix.close(fd)


def _pipe() -> list[int]:
    """No end blocks."""
    ends = [_above_stdio(fd) for fd in os.pipe()]
    for fd in ends:
        os.set_blocking(fd, False)
    return ends


def _close_all(fds: list[int]) -> None:
    """Each is forgotten first, so that a fork meanwhile cannot have it closed twice."""
    while fds:
        posix.close(fds.pop())


def _read(fd: int, size: int = 1 << 16) -> bytes:
    try:
        return os.read(fd, size)
    except BlockingIOError:
        return b""


class Bell:
    """An eventfd, or a pipe. Each process keeps both ends, so no write raises SIGPIPE."""

    def __init__(self, numbers: list[int] | None = None) -> None:
        if sys.platform == "linux" and numbers is None and hasattr(os, "eventfd"):
            numbers = [_above_stdio(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))]
        self.numbers = numbers or _pipe()
        self.watched = self.numbers[0]

    def ring(self, receipts: list[int]) -> None:
        """Ring, and add to `receipts`. Ctrl-C cannot come between the two: it is one call of C."""
        receipts.extend(map(os.write, self.numbers[-1:], (_RING,)))

    def clear(self) -> None:
        _read(self.watched, 256)  # a pipe that has had more rings just wakes its sleeper again

    def close(self) -> None:
        _close_all(self.numbers)


class Watch:
    """For one thread at a time."""

    def __init__(self, *watched: int) -> None:
        self._poll = _poll()
        for fd in watched:
            self._poll.register(fd, select.POLLIN)

    def wait(self, seconds: float) -> dict[int, int]:
        """Those that are ready, as keys. The time must not be negative."""
        return dict(self._poll.poll(1000 * seconds if seconds < _FOR_EVER else None))


class Memory:
    def __init__(self, numbers: list[int] | None = None) -> None:
        self.numbers = numbers or [_above_stdio(_unnamed_file())]

    def map(self, size: int) -> memoryview:
        """At least the first `size` bytes. They stay mapped for as long as any view of them."""
        [fd] = self.numbers
        if os.fstat(fd).st_size < size:
            os.ftruncate(fd, size)
        return memoryview(mmap.mmap(fd, size))

    def discard(self, start: int) -> None:
        """Give the pages from here on back to the system. On macOS they are a file's anyway."""
        [fd] = self.numbers
        size = os.fstat(fd).st_size
        if size > start and hasattr(mmap, "MADV_REMOVE"):
            with mmap.mmap(fd, size) as whole:
                whole.madvise(mmap.MADV_REMOVE, start)

    def close(self) -> None:
        _close_all(self.numbers)


def _unnamed_file() -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    if hasattr(libc, "memfd_create"):  # which conda's Pythons do not have in `os`
        fd: int = libc.memfd_create(b"lifeguard", _MFD_CLOEXEC)
        if fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return fd
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Process:
    """Our child is the warden (`boot.py`), and the worker is its child. Three pipes lead there:

    lifeline   a byte on it, or its end, has the warden kill everything
    status     the warden writes how the worker ended, once everything is gone
    log        the worker's stack, as it dies

    Only the warden kills, so no signal can hit a process that has been given the same pid. Nor does
    it matter if something else in this process reaps our children, as gevent and gunicorn do.
    """

    def __init__(self, command: Command, inherited: list[list[int]]) -> None:
        self._fds: list[int] = []
        try:
            for _ in range(3):
                self._fds += _pipe()
            lifeline, self._lifeline, self.watched, status, self._log, log = self._fds
            numbers = [[lifeline, status], [log], *inherited]
            self._warden = _spawn(command, numbers)
        except BaseException:
            self.close()
            raise
        for fd in status, log:
            self._fds.remove(fd)
            posix.close(fd)

    def kill(self) -> None:
        os.write(self._lifeline, b"k")

    def ask_for_stack(self) -> None:
        """Have the worker write its stack and die, whatever it is doing."""
        os.write(self._lifeline, b"s")

    def finish(self, worker: int) -> tuple[int, bytes]:
        """Once `watched` is ready: the worker's status, as `subprocess` gives it, and its log."""
        status = _read(self.watched)
        if not status and worker:  # the warden itself was killed
            with suppress(OSError):
                os.killpg(worker, signal.SIGKILL)
        wardens = -signal.SIGKILL
        with suppress(ChildProcessError):
            wardens = os.waitstatus_to_exitcode(posix.waitpid(self._warden, 0)[1])
        return int(status or wardens), _read(self._log)

    def close(self) -> None:
        _close_all(self._fds)


def _spawn(command: Command, numbers: list[list[int]]) -> int:
    """In a process group of its own, where the terminal's Ctrl-C does not reach it."""
    actions: list[tuple[object, ...]] = []
    for group in numbers:
        for fd in group:  # by way of 0, as a dup2 onto itself leaves close-on-exec set on macOS
            actions += [(os.POSIX_SPAWN_DUP2, fd, 0), (os.POSIX_SPAWN_DUP2, 0, fd)]
    actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
    arguments = command.arguments(numbers)
    return posix.posix_spawn(
        arguments[0],
        arguments,
        command.environment,
        file_actions=actions,
        setpgroup=0,  # conda's Pythons lack `setsid` here
        setsigmask=(),
        setsigdef=(signal.SIGTERM, _DUMP),
    )


def dump_stack_when_asked(numbers: list[int]) -> int:
    """In a worker. Returns the descriptor of its log."""
    [log] = numbers
    faulthandler.register(_DUMP, log, chain=True)  # to the default action, which is to die
    return log
