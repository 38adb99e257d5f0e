"""How to start a Python that finds the same modules and files as this one."""

import os
import sys
from contextlib import suppress

from ..._platform.stdlib import this_python

_BOOT = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "boot.py")


class Command:
    """All is noted when it is made, so that a restart gives the same worker as the first start."""

    def __init__(self) -> None:
        if getattr(sys, "frozen", False) or not sys.executable:
            raise RuntimeError("isolate needs a Python to start, and sys.executable is not one")
        self._python, self.environment = this_python()
        self._folder = ""
        with suppress(FileNotFoundError):  # it has been removed
            self._folder = os.getcwd()
        self._path = [entry for entry in sys.path if isinstance(entry, str)]

    def arguments(self, numbers: list[list[int]]) -> list[str]:
        """What `boot.py` reads. -P keeps its folder off the path."""
        inherited = "/".join(",".join(map(str, group)) for group in numbers)
        return [*self._python, "-P", _BOOT, str(os.getpid()), inherited, self._folder, *self._path]
