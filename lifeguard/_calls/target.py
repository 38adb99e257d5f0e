"""What a call is made on: a handle, a Slot, or a lease that the caller already holds."""

from collections.abc import Callable
from typing import Any, TypeAlias

from .._core import leases
from .._core.arguments import wrong_type
from .._core.handle import Handle
from .._core.node import find_handle
from .._gate import Lease


class Source:
    """Gives leases on whichever handle is current. A Slot is one."""

    def lease(
        self, *, on_cancel: Callable[[], object] | None = None, handoff: bool = False
    ) -> Lease[Any]:
        raise NotImplementedError

    def _current(self) -> Handle[Any]:
        """It may have been replaced, or closed, by the time it is used."""
        raise NotImplementedError


Target: TypeAlias = Handle[Any] | Source | Lease[Any]

KINDS = (Handle, Source, Lease)


def target_behind(target: object) -> Target:
    """For an object of any other kind. That is its handle, unless its class knows better."""
    if (find := getattr(type(target), "_lifeguard_target", None)) is not None:
        found: Target = find(target)
        return found
    handle: Handle[Any] | None = find_handle(target)
    if handle is None:
        expected = "a handle, an object with one as .handle, a Slot or a Lease"
        raise wrong_type("target", expected, target)
    return handle


def hand_off(target: Target, on_cancel: Callable[[], object]) -> Lease[Any]:
    take = target.branch if isinstance(target, Lease) else target.lease
    return take(on_cancel=on_cancel, handoff=True)


def pin(target: Target) -> Lease[Any] | None:
    """A lease that this thread holds, and that is no call. None if the target is gone."""
    return leases.pin(target._current() if isinstance(target, Source) else target)


def name_of(target: Target) -> str:
    if isinstance(target, Lease):
        return leases.name_of(target)
    return (target._current() if isinstance(target, Source) else target).name
