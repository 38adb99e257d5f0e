"""One handle over an object that another package builds from many."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

from .._core.arguments import check_function, wrong_type
from .._core.handle import Handle, HandleLike, require_handle
from .._core.orphans import Orphans
from .._core.results import check_made
from .._platform.interrupts import always, or_else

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
    check_function("factory", factory, "callable")
    if close is not None:
        check_function("close", close)
    if not (name is None or isinstance(name, str)):
        raise wrong_type("name", "a string or None", name)
    parent = None if owner is None else require_handle("owner", owner)
    if parent is not None and parent.closed:
        raise parent._refusal("cannot adopt: ")
    orphans = Orphans(name)
    made: list[Handle[T]] = []

    def build() -> T:
        orphans.start()
        return factory()

    def build_and_adopt() -> Handle[T]:
        result = always(build, orphans.stop)
        check_made(result, "the factory")
        if parent is not None and parent.closed:  # a refused handle is destroyed at once
            orphans.close()
        made.append(Handle(result, close or _nothing, name=name, owner=parent))
        orphans.give_to(made[0])
        return made[0]

    # Without a lease the owner could be destroyed meanwhile, and the result would have to be
    # leaked.
    with nullcontext() if parent is None else parent._hold():
        return or_else(build_and_adopt, lambda: orphans.close(*made))


def _nothing(_result: object) -> None:
    """A destructor, so that dropping the handle unclosed is warned of."""
