"""Processes that were left running, and children that ended and were not reaped."""

import functools
import os
import shlex
import warnings
from contextlib import suppress
from typing import Any

from ..._platform.stdlib import FORK_EXEC
from . import births, native_threads, proc
from .births import Birth
from .descendants import Orphans
from .dropped import Droppable
from .kind import Thing, import_psutil
from .options import Options

_MOST = 4096  # births to remember
# By pid: the birth, the command, which a zombie no longer has, and the pid as its holder has it.
_births: dict[int, tuple[Birth, str, int]] = {}
_served: dict[int, Any] = {}  # multiprocessing's processes, which may be its fork server's children


class Children(Droppable[int]):
    name = "children"
    ends_by_itself = True
    when_dropped = "dropped before it was waited for"

    def __init__(self, options: Options) -> None:
        self._psutil = import_psutil(self.name)
        self._has_list = native_threads.can_list() and proc.exists("/proc/thread-self/children")
        self._orphans = Orphans()
        _install(self._psutil)
        super().__init__(options)

    def present(self) -> set[int]:
        has_children = _may_have_children()
        found = self._orphans.look(has_children)
        if not has_children:
            return found
        found |= self._children()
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
        birth, command, pid = _births.get(key) or (None, "", key)
        if birth is not None and birth.time < since:
            birth, command = None, ""
        with suppress(self._psutil.Error):
            name = command or self._name_of(key)
            # Whatever can wait for a child holds the very int that starting it returned.
            token = None if birth is None else id(pid)
            turns = functools.partial(native_threads.turns, key)
            return Thing(key, name, birth, token=token, activity=turns)
        return None

    def _name_of(self, pid: int) -> str:
        """Its command line, or for a zombie, which has none, the name of its program."""
        process = self._psutil.Process(pid)
        try:
            command = shlex.join(process.cmdline())
        except (self._psutil.ZombieProcess, self._psutil.AccessDenied):
            command = ""
        return command or str(process.name())

    def identify(self, warning: warnings.WarningMessage) -> tuple[str, Birth] | None:
        noted = _births.get(getattr(warning.source, "pid", 0))
        return None if noted is None else (noted[1], noted[0])

    def examine(self, thing: Thing) -> None:
        with suppress(self._psutil.Error):
            has_ended = self._psutil.Process(thing.key).status() == self._psutil.STATUS_ZOMBIE
            thing.detail = "ended but not reaped" if has_ended else "still running"


def _may_have_children() -> bool:
    """One system call, which reaps nothing."""
    try:
        if hasattr(proc.system, "waitid"):
            proc.system.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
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
    _births[pid] = births.note(), command, pid
    if len(_births) > _MOST:
        for old in list(_births)[: _MOST // 2]:
            _births.pop(old, None)


def _command(args: Any) -> str:
    if isinstance(args, str | bytes | os.PathLike):
        return os.fsdecode(args)
    with suppress(TypeError):
        return shlex.join(map(os.fsdecode, args))
    return ""
