"""Collecting the handles that some code makes with no owner, and giving them one."""

from dataclasses import replace
from typing import Any

from .close import close_logging_errors
from .context import set_variable
from .edges import give_owner
from .handle import Handle
from .link import on_ownerless
from .node import Adopted, Node


class Orphans:
    def __init__(self, name: str | None) -> None:
        """`name` is that of the handle which is to own them."""
        self._name = name
        self._nodes: list[Node] = []
        self._outer = on_ownerless.get()
        self._is_collecting = False

    def start(self) -> None:
        """Collect those that are made in this context from now on, except libraries."""
        self._is_collecting = True
        set_variable(on_ownerless, self._collect)

    def stop(self) -> None:
        self._is_collecting = False  # a task that was started meanwhile has inherited the context
        set_variable(on_ownerless, self._outer)

    def _collect(self, node: Node) -> None:
        if self._is_collecting and not node.is_library:
            self._nodes.append(node)

    def give_to(self, handle: Handle[Any]) -> None:
        """Nobody else can close them, so dropping the handle does."""
        whole = handle._node
        whole.options = replace(whole.options, is_whole=True)
        for node in self._claim():
            if node.owner is None and not give_owner(node, whole):
                raise whole.refusal("cannot adopt: ")
        self._nodes.clear()

    def close(self, *handles: Handle[Any]) -> None:
        """Cancel and close these handles, and the orphans that have no owner yet."""
        nodes = [handle._node for handle in handles]
        nodes += self._claim()
        if nodes:
            close_logging_errors(nodes, cancel=True)
        self._nodes.clear()

    def _claim(self) -> list[Node]:
        """Those that still have no owner, labelled so that their errors can say who took them."""
        nodes = [node for node in self._nodes if node.owner is None]
        for node in nodes:
            if not node.closed:
                node.label = Adopted(node.name, self._name)
        return nodes
