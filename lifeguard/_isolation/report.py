"""How a worker died, in words."""

import re
import signal
from typing import NamedTuple

from .._errors import CrashedError

_WINDOWS_EXCEPTIONS = 0xC0000000
_OUR_THREADS = re.compile(r'"[^"]*_isolation[^"]*", line \d+ in _?listen$', re.MULTILINE)
_OUR_FRAMES = re.compile(
    r'^  File "[^"]*lifeguard._isolation[^"]*", line \d+ in .*\n?', re.MULTILINE
)


class Death(NamedTuple):
    how: str  # such as "was killed by SIGSEGV"
    stack: str = ""

    def error(self, name: str, doing: str, sequel: str = "") -> CrashedError:
        stack = f"\n{self.stack}" if self.stack else ""
        return CrashedError(f"the worker of {name!r} {self.how} {doing}.{sequel}{stack}")


def describe_status(status: int) -> str:
    if status >= _WINDOWS_EXCEPTIONS:
        return f"crashed with exception {status:#x}"
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    hint = " (the system sends that when memory runs out)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


def describe_stack(log: bytes) -> str:
    """What `faulthandler` wrote, less the threads and frames that are only lifeguard's."""
    blocks = log.decode(errors="replace").replace("\r\n", "\n").split("\n\n")
    wanted = [
        _OUR_FRAMES.sub("", block).strip()
        for block in blocks
        if not (_OUR_THREADS.search(block) or block.startswith("Extension modules"))
    ]
    return "\n".join(filter(None, wanted))


def describe_bytes(size: float) -> str:
    return f"{size / (1 << 20):,.0f} MiB" if size >= 10 << 20 else f"{size:,.0f} bytes"
