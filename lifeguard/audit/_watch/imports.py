"""Knowing when a module is being imported: what it makes then is nobody's."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType

from ..._platform.stdlib import ThreadLocal, around_imports

# Each is called on the importing thread, with its depth, at the start (True) and end of an import.
listeners: dict[Callable[[int, bool], object], None] = {}
_awaited: dict[str, list[Callable[[ModuleType], object]]] = {}
_here = ThreadLocal()


def depth() -> int:
    """How many imports this thread is inside, of those begun since the first watch."""
    return getattr(_here, "depth", 0)


def when_imported(name: str, call: Callable[[ModuleType], object]) -> None:
    """Call now if the module is loaded, and otherwise once it is, so as not to load it."""
    install()
    if (module := sys.modules.get(name)) is not None:
        call(module)
    else:
        _awaited.setdefault(name, []).append(call)


@functools.cache
def install() -> None:
    around_imports(_begin, _end)


def _begin(name: str) -> None:
    _here.depth = inner = depth() + 1
    for listener in list(listeners):
        listener(inner, True)


def _end(name: str) -> None:
    inner = depth()
    _here.depth = inner - 1
    if name in _awaited and (module := sys.modules.get(name)) is not None:
        for call in _awaited.pop(name, ()):
            call(module)
    for listener in list(listeners):
        listener(inner, False)
