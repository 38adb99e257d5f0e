"""What the drill needs from the operating system: all of it that differs between platforms.

`prepare` and `set_alarm` are for a trial's own process, and `crash` names how one ended. `lacks`
says why a hazard cannot be drilled here. The rest serves the unload scenario.
"""

import os
import signal
import sys
from pathlib import Path

# Freed memory is overwritten at once, so that a use after free cannot pass by luck.
POISON = {
    "linux": {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"},
    "darwin": {"MallocScribble": "1"},
}.get(sys.platform, {})

if sys.platform == "win32":
    import ctypes

    HUNG = -1  # no process has this status: there is no alarm, and the command ends the trial
    _NO_DIALOGS = 3  # SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX
    _ERROR_STATUSES = range(0xC0000000, 0xD0000000)
    _CRASHES = {
        0xC0000095: "integer overflow",
        0xC0000005: "access violation",
        0xC0000374: "heap corruption",
        0xC0000409: "abort",
    }

    def lacks(hazard: str) -> str | None:
        return {
            "fork": "Windows has no fork",
            "status": "TensorFlow's Windows package has no C library",
        }.get(hazard)

    def prepare() -> None:
        ctypes.windll.kernel32.SetErrorMode(_NO_DIALOGS)

    def set_alarm(seconds: int) -> None:
        pass

    def crash(status: int) -> str | None:
        return _CRASHES.get(status, f"status {status:#x}") if status in _ERROR_STATUSES else None

    def caught_crash(error: Exception) -> str | None:
        """ctypes turns a crash inside a call into an OSError."""
        is_crash = isinstance(error, OSError) and "exception: access violation" in str(error)
        return "access violation" if is_crash else None

    def is_mapped(library: Path) -> bool:
        return bool(ctypes.windll.kernel32.GetModuleHandleW(str(library)))

    def threads() -> set[str]:
        """Not compared, as Windows starts and ends threads of its own in every process."""
        return set()

else:
    import resource

    HUNG = -signal.SIGALRM

    def lacks(hazard: str) -> str | None:
        if hazard == "crash" and os.uname().machine != "x86_64":
            return "only x86 traps on the division that crashes the kernel"
        is_unloading_unseen = hazard == "unload" and sys.platform != "linux"
        return "libraries are unloaded only on Linux and Windows" if is_unloading_unseen else None

    def prepare() -> None:
        # Linux ignores a limit of 0 when it pipes cores to a crash reporter. 1 stops both.
        hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
        limit = 1 if hard and sys.platform == "linux" else 0
        resource.setrlimit(resource.RLIMIT_CORE, (limit, limit))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])

    def set_alarm(seconds: int) -> None:
        """This ends a hung trial even if the command has been killed."""
        signal.alarm(seconds)

    def crash(status: int) -> str | None:
        names = {each.value: each.name for each in signal.Signals}
        return names.get(-status, "signal") if status < 0 else None

    def caught_crash(error: Exception) -> str | None:
        return None

    def is_mapped(library: Path) -> bool:
        return bytes(library) in Path("/proc/self/maps").read_bytes()

    def threads() -> set[str]:
        return set(os.listdir("/proc/self/task"))
