"""One handle over an object that another package builds from many."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from .._core.close import close_logging_errors
from .._core.context import set_variable
from .._core.edges import give_owner
from .._core.handle import Handle, HandleLike
from .._core.link import on_ownerless
from .._core.node import Node, require_node
from .._core.options import check_function, wrong_type

T = TypeVar("T")


def adopt(
    factory: Callable[[], T],
    *,
    close: Callable[[T], object] | None = None,
    name: str | None = None,
    owner: HandleLike | None = None,
) -> Handle[T]:
    """Call `factory()`, and return a handle on the result that owns the handles which it made.

    Those are the ones made in the factory's own context and with no `owner`, except libraries.
    `close(result)` is the destructor. If the factory raises, what it made is closed.
    """
    if not callable(factory):
        raise wrong_type("factory", "callable", factory)
    check_function("factory", factory)
    if close is not None:
        check_function("close", close)
    if not (name is None or isinstance(name, str)):
        raise wrong_type("name", "a string or None", name)
    parent = None if owner is None else require_node("owner", owner)
    if parent is not None and parent.closed:
        raise parent.refusal("cannot adopt: ")

    made: list[Node] = []
    is_building = True  # a task that the factory starts inherits its context, and may outlive it

    def collect(node: Node) -> None:
        if is_building and not node.is_library:
            made.append(node)

    outer, handle = on_ownerless.get(), None
    try:
        set_variable(on_ownerless, collect)
        result = factory()
        is_building = False
        on_ownerless.set(outer)
        if result is None:
            raise ValueError("the factory returned None; it must return the object to guard")
        if parent is not None and parent.closed:  # a refused handle is destroyed at once
            close_logging_errors([node for node in made if node.owner is None], cancel=True)
        handle = Handle(result, close or _nothing, name=name, owner=owner)
        handle._node.options = replace(handle._node.options, is_whole=True)
        for node in made:
            if node.owner is None and not give_owner(node, handle._node):
                raise handle._node.refusal("cannot adopt: ")
        return handle
    except BaseException:
        is_building = False
        on_ownerless.set(outer)
        orphans = [node for node in made if node.owner is None]
        close_logging_errors(orphans if handle is None else [handle._node, *orphans], cancel=True)
        raise
    finally:
        made.clear()


def _nothing(_result: object) -> None:
    """A destructor, so that dropping the handle unclosed is warned of."""
