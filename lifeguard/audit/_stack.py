"""Where something happened: capturing a stack, and picking the user's line from it."""

import functools
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from types import CodeType, FrameType
from typing import TypeAlias

# Innermost first: the code, line number and module of each frame. It refers to no local variable.
Stack: TypeAlias = tuple[tuple[CodeType, int, str], ...]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = os.path.dirname(functools.__file__) + os.sep
_TESTS = re.compile(r"[/\\](tests[/\\]|(test_[^/\\]*|[^/\\]*_test|tests|conftest)\.py$)")
_SITE = re.compile(r".*[/\\](site|dist)-packages(?=[/\\])")
_SYSTEM = ("/usr/lib", "/usr/share/", "/lib", "/var/lib/", "/var/cache/", "/var/db/", "/run/")


@dataclass(frozen=True)
class Line:
    """One frame of a stack."""

    __module__ = "lifeguard.audit"

    file: str
    line: int
    function: str
    module: str

    def __str__(self) -> str:
        return f"{_shorten(self.file)}:{self.line} in {self.function}"


def _shorten(path: str) -> str:
    try:
        return path.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
    except OSError:  # the working directory was deleted
        return path


class Author(Enum):
    USER = "user"
    PACKAGE = "an installed package"
    PLUMBING = "lifeguard or the standard library"
    RUNNER = "what started the user's code"


# For loops over frames: Python 3.11 is slow to look up a member.
USER, PLUMBING, RUNNER = Author.USER, Author.PLUMBING, Author.RUNNER


@functools.lru_cache(maxsize=4096)
def author(path: str) -> Author:
    folders = path.split(os.sep)[:-1]
    if path.startswith(_PACKAGE + "_cli") or "_pytest" in folders[-2:]:
        return Author.RUNNER
    if path.startswith(_PACKAGE):
        return Author.PLUMBING
    if site := _SITE.match(path):  # a package's tests may be installed with it
        return Author.USER if _TESTS.search(path, site.end()) else Author.PACKAGE
    return Author.PLUMBING if path.startswith((_STDLIB, "<frozen ")) else Author.USER


def is_library(path: str, module: str) -> bool:
    """Whether this is a package's code, installed or in its checkout, rather than a test's."""
    if author(path) is Author.PACKAGE:
        return True
    package = getattr(sys.modules.get(module), "__package__", None)
    if not package or module == "__main__":
        return False
    return not _TESTS.search(f"/{module.replace('.', '/')}.py")


def is_installed(path: str) -> bool:
    """Whether this file came with a package, with Python or with the system."""
    if _SITE.match(path):
        return True
    folders = (*_SYSTEM, f"{sys.base_prefix}/lib/", f"{sys.base_prefix}/share/")
    return path.startswith(folders) and _shorten(path) == path


def author_of(frame: FrameType) -> Author:
    """Methods that a library generates, such as a dataclass's, are nobody's lines."""
    path = frame.f_code.co_filename
    if path.startswith(("<string>", "<attrs ")) and frame.f_globals.get("__name__") != "__main__":
        return Author.USER if frame.f_code.co_name == "<module>" else Author.PLUMBING
    return author(path)


def capture(frame: FrameType | None) -> Stack:
    """The frames of users and installed packages, from this one outwards."""
    frames = []
    while frame is not None:
        code = frame.f_code
        by = author(code.co_filename) if code.co_filename[:1] != "<" else author_of(frame)
        if by is RUNNER:
            break
        if by is not PLUMBING:
            frames.append((code, frame.f_lineno or 0, str(frame.f_globals.get("__name__"))))
        frame = frame.f_back
    return tuple(frames)


def lines(stack: Stack) -> tuple[Line, ...]:
    return tuple(Line(code.co_filename, line, code.co_name, module) for code, line, module in stack)


def is_users(line: Line) -> bool:
    return author(line.file) is Author.USER


def users_line(stack: Sequence[Line]) -> Line | None:
    """The innermost line outside installed packages, or else the innermost of all."""
    return next(filter(is_users, stack), stack[0] if stack else None)


def makers(stack: Stack) -> set[str]:
    """The modules from the innermost frame to the user's line, and the packages they are in."""
    names = set()
    for code, _, module in stack:
        while module:
            names.add(module)
            module = module.rpartition(".")[0]
        if author(code.co_filename) is Author.USER:
            break
    return names
