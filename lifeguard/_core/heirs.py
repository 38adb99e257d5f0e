"""Objects that C counts references to, and that may therefore outlive their handle.

Such a handle's destructor only drops one reference. Its *heir* is a second node, which shares what
the handle keeps, needs what it needs, and takes over its callbacks. Like a view, the heir has no
owner and is closed by no shutdown. It ends when C calls the object's destroy notification.
"""

from contextvars import copy_context
from functools import partial
from typing import Any

from .._gate import gate
from .._gate.terms import CALLBACK, NEED_EVEN_IF_CLOSED, RELINKED
from .._platform.threads import threads
from .callback import callback
from .link import link, on_ownerless
from .node import Node, ViewNode, acting
from .options import Options

_OPTIONS = Options(leak=True, warn=False)

_heirs: dict[Node, Any] = {}  # by resource; the only reference to each heir's handle


def heir_of(resource: Node) -> Node | None:
    handle = _heirs.get(resource)
    return None if handle is None else handle._node


def dependant(name: str, needs: tuple[Node, ...]) -> Any:
    """A handle that keeps these nodes, open or closed, until it is dropped. Lease them first."""

    def make() -> Any:
        on_ownerless.set(None)  # an owner's close would free them under whatever is using them
        handle: Any = gate.BaseHandle()
        node = ViewNode(0, None, name, _OPTIONS)
        link(handle, node, None, ())  # with a need that is closed, it would be born closed
        for need in needs:
            if gate.relink(node, None, need, NEED_EVEN_IF_CLOSED, None) != RELINKED:
                raise need.refusal(f"cannot make {name!r}: ")
        return handle

    return copy_context().run(make)


def destroy_notification(handle: Any, ctype: Any) -> Any:
    resource = handle._node.resource
    with handle._hold():
        no_pin = partial(gate.admit, None, CALLBACK)
        pointer = callback(handle, resource, no_pin, ctype, partial(_end, resource), None)
        heir = dependant(f"what C keeps of {handle.name}", tuple(resource.needs))
        heir._node.reuse = resource.reuse
        heir._node.kept[None] = [resource.kept]
        if _heirs.setdefault(resource, heir) is not heir:
            raise ValueError(f"{handle.name!r} has a destroy notification already")
    return pointer


def _end(resource: Node, *_arguments: object) -> int:
    """What this frees may have a destructor that joins the library's threads, so not on those."""
    drop = partial(_drop, resource)
    if gate.caught_here() is not None or acting() or not threads.start(drop):
        drop()
    return 0


def _drop(resource: Node) -> None:
    _heirs.pop(resource, None)
