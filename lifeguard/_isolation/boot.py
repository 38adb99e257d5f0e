"""The script with which a worker starts. It sees to it that the worker dies with its owner.

A worker cannot watch its owner by itself, as it may be stuck in native code with the GIL. Linux's
PR_SET_PDEATHSIG will not do either: it fires when the *thread* that made the child ends, and spares
grandchildren. So on POSIX this process forks, before it has imported anything large, and the parent
stays as the *warden*. That sleeps until the worker ends, the owner ends, or the owner says so. Then
it kills and reaps all that is left, and reports. On Windows a job object does the same.
"""

import ctypes
import os
import select
import signal
import sys

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def main() -> None:
    owner, inherited, folder, *path = sys.argv[1:]
    guard, *numbers = [[int(each) for each in group.split(",")] for group in inherited.split("/")]
    ours = [number for group in numbers for number in group]
    if sys.platform == "win32":
        _join_job(guard[0], ours)
    else:
        _fork_under_warden(int(owner), guard[0], guard[1], ours)
    if folder:
        os.chdir(folder)
    sys.argv[:], sys.path[:] = [""], path

    from lifeguard._isolation.worker import work

    work(numbers)


if sys.platform == "win32":

    def _join_job(job: int, ours: list[int]) -> None:
        """If the owner is dead, ours is the last handle, and closing it kills us."""
        kernel, handle = ctypes.WinDLL("kernel32", use_last_error=True), ctypes.c_void_p
        if not kernel.AssignProcessToJobObject(handle(job), handle(-1)):
            raise ctypes.WinError(ctypes.get_last_error())
        kernel.CloseHandle(handle(job))
        for number in ours:
            os.set_handle_inheritable(number, False)

else:

    def _fork_under_warden(owner: int, lifeline: int, status: int, ours: list[int]) -> None:
        """Returns only in the worker, which leads a session and its process group."""
        kept = [2, *sorted([lifeline, status, *ours])]
        for low, high in zip(
            kept, [*kept[1:], max(map(int, os.listdir("/dev/fd"))) + 1], strict=True
        ):
            os.closerange(low + 1, high)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so orphans come to us, even from another session
        warden, worker = os.getpid(), os.fork()
        if worker:
            try:
                _sleep_until_the_end(owner, worker, lifeline)
            finally:
                _end_all(worker, status)
        os.setsid()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != warden:
            os._exit(1)
        os.close(lifeline)
        os.close(status)
        for fd in ours:
            os.set_inheritable(fd, False)

    def _prctl(option: int, value: int) -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))

    _statuses: dict[int, int] = {}  # the worker's, by its pid, once it has been reaped

    def _sleep_until_the_end(owner: int, worker: int, lifeline: int) -> None:
        """A process that the owner forked may hold the lifeline open, so that is not enough."""
        signals, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        for number in signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
            signal.signal(number, lambda *_: None)
        watch, pause = select.poll(), None
        watch.register(lifeline, select.POLLIN)
        watch.register(signals, select.POLLIN)
        try:
            watch.register(os.pidfd_open(owner), select.POLLIN)  # type: ignore[attr-defined, unused-ignore]
        except (AttributeError, OSError):  # macOS, or Linux before 5.3
            pause = 1000
        while os.getppid() == owner:
            _reap(worker)
            if _statuses:
                return
            for fd, _ in watch.poll(pause):
                if fd == signals:
                    os.read(signals, 4096)
                elif fd == lifeline and os.read(lifeline, 1) == b"s":
                    os.kill(worker, signal.SIGUSR2)
                else:
                    return

    def _reap(worker: int) -> bool:
        """Collect the children that have ended. Whether any is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == worker:
                    _statuses.setdefault(worker, ended[1])
        except ChildProcessError:
            return False
        return True

    def _end_all(worker: int, status: int) -> None:
        try:
            _kill(-worker)
            if not _statuses:
                _kill(worker)  # it may not have made its group yet
                _statuses[worker] = os.waitpid(worker, 0)[1]
            # As each of these dies, its own children become ours.
            while _reap(worker) and (killed := [pid for pid in _children() if _kill(pid)]):
                os.waitpid(killed[0], 0)
            os.write(status, b"%d" % os.waitstatus_to_exitcode(_statuses[worker]))
        finally:
            os._exit(0)

    def _kill(pid: int) -> bool:
        try:
            os.kill(pid, signal.SIGKILL)
        except OSError:
            return False
        return True

    def _children() -> list[int]:
        """Only on Linux can there be any besides the worker."""
        found = []
        for name in filter(str.isdigit, os.listdir("/proc")):
            try:
                with open(f"/proc/{name}/stat", "rb") as file:
                    parent = int(file.read().rpartition(b")")[2].split()[1])
            except (OSError, IndexError):  # it has gone
                continue
            if parent == os.getpid():
                found.append(int(name))
        return found


if __name__ == "__main__":
    main()
