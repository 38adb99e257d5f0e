"""What the layers above the core may ask of a lease, without touching its node."""

from collections.abc import Hashable
from typing import Any

from .._gate import Lease, gate
from .._gate.holder import Holder
from .._gate.terms import CALL, PIN


def name_of(lease: Lease[Any]) -> str:
    name: str = lease._node.name
    return name


def resource_of(lease: Lease[Any]) -> Hashable:
    """What is the same for every lease on a resource and on its shares."""
    serial: int = lease._node.resource.serial
    return serial


def holder_of(lease: Lease[Any]) -> Holder | None:
    """None for queued work, and once it is released."""
    holder: Holder | None = lease._holder
    return holder if lease._held else None


def has_lock(lease: Lease[Any]) -> bool:
    return lease._lock is not None


def can_be_cancelled(lease: Lease[Any]) -> bool:
    """Not so a destructor's lease on what is closed."""
    return lease._role == CALL


def pin(beside: Any) -> Lease[Any] | None:
    """Make a close of this handle or lease wait, though for no call. None if it is too late."""
    return gate.admit(beside._node, PIN)


def current_holder() -> Holder:
    return gate.current_holder()
