"""What the core does differently for a shared library.

Any destructor or hook may lease it for as long as it is mapped. And closing a library does not stop
its threads, nor clear the pointers in its globals, so what it keeps lasts for as long as it is
mapped.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

from .._gate import gate
from .._gate.terms import DONE, PIN
from .._platform import mappings
from .._platform.interrupts import always
from .._platform.stdlib import keep_forever
from .handle import Handle
from .node import Node, release_all
from .options import PLAIN

T = TypeVar("T")

# Each with its library's file, or with None if that is never unmapped.
_kept_while_mapped: dict[int, tuple[mappings.File | None, object]] = {}
keep_forever(_kept_while_mapped)


class _LibraryNode(Node):
    __slots__ = ("file", "keep_mapped", "remains")
    is_library = stands_apart = True
    file: mappings.File | None
    keep_mapped: Callable[[], bool]  # from now on; False if it is too late
    remains: Node  # has the value too, and is in no graph, so it is never closed

    def freed_nothing(self) -> bool:
        return self.keep_mapped()

    def lease_remains(self) -> Any:
        return gate.admit(self.remains, PIN) if self.keep_mapped() else None

    @property
    def kept(self) -> dict[Hashable, list[Any]]:
        """Whatever is kept comes through here: from the handle, a share or a transfer."""
        kept = super().kept
        if self.state != DONE:
            _kept_while_mapped[id(kept)] = self.file, kept
        return kept


class LibraryHandle(Handle[Any]):
    _node_type = _LibraryNode

    def _describe(self, file: mappings.File | None, keep_mapped: Callable[[], bool]) -> None:
        """Call this as soon as it is made."""
        node = cast(_LibraryNode, self._node)
        node.file, node.keep_mapped = file, keep_mapped
        node.remains = Node(node.value, None, node.label, PLAIN)
        node.remains.reuse = True

    def _track(self, on_use: Callable[[], object]) -> None:
        """Have each holder of a lease call `on_use`."""
        self._node.options = replace(self._node.options, on_use=on_use)
        self._node.tracked = True

    def _look_into(self, look: Callable[[Any], T]) -> T:
        """Call `look(value)`, which calls nothing in the library, and so is not tracked."""
        node, pins = self._node, []

        def pin_and_look() -> T:
            pins.append(None if node.closed else gate.admit(node, PIN))
            if pins[0] is not None:
                return look(node.value)
            with self.lease() as value:  # which only a destructor or a hook is given
                return look(value)

        return always(pin_and_look, partial(release_all, pins))


def keep_loaded(library: object) -> None:
    _kept_while_mapped[id(library)] = None, library


def forget_unmapped() -> None:
    """Let go of what was kept for libraries that have since been unmapped."""
    entries = _kept_while_mapped.copy()  # first: a later entry may be for a later load of its file
    files = {file for file, _ in entries.values() if file is not None}
    gone = {file for file in files if not mappings.is_mapped(file)}
    for key, (file, _) in entries.items():
        if file in gone:
            _kept_while_mapped.pop(key, None)
