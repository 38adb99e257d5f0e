"""Child processes that were left running, or that ended and were not reaped."""

import functools
import os
import shlex
import subprocess
from contextlib import suppress
from typing import Any

from ..._platform.stdlib import FORK_EXEC
from . import births, native_threads, proc
from .births import Birth
from .kind import Census, Thing, import_psutil
from .options import Options

_MOST = 4096  # births to remember
_births: dict[int, tuple[Birth, str]] = {}  # by pid, with the command; a zombie no longer has one
_served: dict[int, Any] = {}  # multiprocessing's processes, which may be its fork server's children
_waitid = getattr(os, "waitid", None)  # as it is before a test mocks it


class Children(Census[int]):
    name = "children"
    ends_by_itself = True

    def __init__(self, options: Options) -> None:
        self._psutil = import_psutil(self.name)
        self._has_list = native_threads.can_list() and os.path.exists("/proc/thread-self/children")
        _install(self._psutil)
        super().__init__(options)

    def present(self) -> set[int]:
        if not _may_have_children():
            return set()
        found = self._children()
        for pid, process in list(_served.items()):
            if process.is_running():
                found.add(pid)
            else:
                _served.pop(pid, None)
        return found

    def _children(self) -> set[int]:
        if not self._has_list:  # psutil reads every process on the machine
            return {child.pid for child in self._psutil.Process().children()}
        found: set[int] = set()
        for thread in native_threads.ids():
            with suppress(OSError):
                found.update(map(int, proc.read(f"task/{thread}/children").split()))
        return found

    def describe(self, key: int, since: int) -> Thing | None:
        birth, command = _births.get(key) or (None, "")
        if birth is not None and birth.time < since:
            birth, command = None, ""
        with suppress(self._psutil.Error):
            process = self._psutil.Process(key)
            return Thing(key, command or shlex.join(process.cmdline()) or process.name(), birth)
        return None

    def stands_for(self, value: object, thing: Thing) -> bool:
        cls = type(value)
        is_process = (
            issubclass(cls, subprocess.Popen) or cls.__name__ == "Popen"
        )  # multiprocessing's
        return is_process and getattr(value, "pid", None) == thing.key

    def examine(self, thing: Thing) -> None:
        with suppress(self._psutil.Error):
            has_ended = self._psutil.Process(thing.key).status() == self._psutil.STATUS_ZOMBIE
            thing.detail = "ended but not reaped" if has_ended else "still running"


def _may_have_children() -> bool:
    """One system call, which reaps nothing."""
    try:
        if _waitid is not None:
            _waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


@functools.cache
def _install(psutil: Any) -> None:
    def started(process: Any) -> None:
        _note(process.pid, f"multiprocessing:{process.name}")
        with suppress(psutil.Error, TypeError, ValueError):
            if (served := psutil.Process(process.pid)).ppid() != os.getpid():
                _served[process.pid] = served

    births.after_call("subprocess", "Popen.__init__", _opened)
    births.after_call("multiprocessing.process", "BaseProcess.start", started)
    births.after_call(*FORK_EXEC, _note)
    births.after_call("os", "forkpty", lambda result: _note(result[0]))
    for name in "fork", "posix_spawn", "posix_spawnp":
        births.after_call("os", name, _note)


def _opened(popen: Any) -> None:
    _note(getattr(popen, "pid", 0), _command(getattr(popen, "args", "")))


def _note(pid: int, command: str = "") -> None:
    _births.pop(pid, None)
    _births[pid] = births.note(), command
    if len(_births) > _MOST:
        for old in list(_births)[: _MOST // 2]:
            _births.pop(old, None)


def _command(args: Any) -> str:
    if isinstance(args, str | bytes | os.PathLike):
        return os.fsdecode(args)
    with suppress(TypeError):
        return shlex.join(map(os.fsdecode, args))
    return ""
