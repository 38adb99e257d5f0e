"""What a call is made on: a handle, a Slot, or a lease that the caller already holds."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from .._core.handle import Handle
from .._core.node import find_handle
from .._core.options import wrong_type
from .._gate import Lease
from .._serving.slot import Slot

Target: TypeAlias = Handle[Any] | Slot[Any] | Lease[Any]

KINDS = (Handle, Slot, Lease)


def handle_of(target: object) -> Handle[Any]:
    if (handle := find_handle(target)) is None:
        expected = "a handle, an object with one as .handle, a Slot or a Lease"
        raise wrong_type("target", expected, target)
    return handle  # type: ignore[no-any-return]


def hand_off(target: Target, on_cancel: Callable[[], object]) -> Lease[Any]:
    take = target.branch if isinstance(target, Lease) else target.lease
    return take(on_cancel=on_cancel, handoff=True)


def hold(target: Target) -> Lease[Any]:
    """Take a lease that this thread holds, without waiting for a Lock or Limit."""
    return target.branch() if isinstance(target, Lease) else target._hold()


def resource_of(lease: Lease[Any]) -> Hashable:
    """What is the same for every lease on a resource and on its shares."""
    serial: int = lease._node.resource.serial
    return serial


def name_of(target: Target) -> str:
    name: str = (target._latest().handle if isinstance(target, Slot) else target)._node.name
    return name
