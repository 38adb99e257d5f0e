"""One proxied object, and how it is freed exactly once."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from ..._core.options import DropAware


class Member(DropAware):
    """The destructor of a proxy's handle. It refers to no proxy or handle, so both can be dropped.

    Dropping them only lets go of the object, as dropping the object would: a result that refers to
    it may still be in use.
    """

    __slots__ = (
        "_closed_children",
        "_proxy",
        "blocks",
        "close",
        "family",
        "free",
        "obj",
        "parent",
        "results",
    )

    def __init__(
        self, family: Any, obj: object, close: str | None, proxy: object, parent: Member | None
    ) -> None:
        self.family, self.parent = family, parent
        self.obj: Any = obj  # held so that its id is not reused; None once it is destroyed
        self.close = close  # the name of the method, or None if that is not to be called
        self.free: Callable[[Any], object] | None = None  # to call in place of that method
        self._closed_children: list[tuple[weakref.ref[Any], str]] = []
        self.results: list[object] = []  # of the close method, until a `close()` returns it
        self.blocks: Any = None  # its `blocks.Blocks`, from the first `with`
        self._proxy: weakref.ref[Any] | None
        self._proxy = weakref.ref(proxy, partial(family.members.pop, id(obj)))

    @property
    def proxy(self) -> Any:
        """None once it has been dropped or destroyed."""
        return self._proxy and self._proxy()

    def is_closing(self) -> bool:
        proxy = self.proxy
        return proxy is not None and proxy.handle.closed

    def forget(self) -> None:
        """From now on, the end of the proxy says nothing about the object's id."""
        self.obj = self._proxy = None

    def dropped(self) -> None:
        self.close = None

    def __call__(self, obj: Any) -> None:
        free, self.free = self.free, None
        self.forget()
        if self.family.members.get(id(obj)) is self:
            self.family.members.pop(id(obj), None)
        if self.close is None:
            return
        if self.parent is not None and self.parent.is_closing():
            self.parent.note_closed(obj, self.close)
        with self.sparing_children():
            if free is not None:
                free(obj)
            elif (result := getattr(obj, self.close)()) is not obj:
                self.results.append(result)

    def note_closed(self, child: object, close: str) -> None:
        """Weakly, since a child that is freed by its last reference has to go first."""
        with suppress(TypeError):  # it allows no weak reference
            self._closed_children.append((weakref.ref(child), close))

    @contextmanager
    def sparing_children(self) -> Iterator[None]:
        """The object's own close may close its children, and those that we have must be left."""
        with ExitStack() as stack:
            for ref, close in self._closed_children:
                stack.enter_context(intercepted(ref(), close, _do_nothing))
            yield


@contextmanager
def intercepted(obj: object, name: str, replacement: Callable[..., object]) -> Iterator[bool]:
    """Hide a method behind an attribute of the instance. Gives False if it cannot have one."""
    attributes = getattr(obj, "__dict__", None)
    if not isinstance(attributes, dict) or name in attributes:
        yield False
        return
    attributes[name] = replacement
    try:
        yield True
    finally:
        attributes.pop(name, None)


def _do_nothing(*_args: object, **_kwargs: object) -> None:
    pass
