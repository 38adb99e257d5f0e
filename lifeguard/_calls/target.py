"""What a call is made on: a handle, a Slot, or a lease that the caller already holds."""

from collections.abc import Callable, Hashable
from typing import Any

from .._core.handle import Handle, find_handle
from .._core.options import wrong_type
from .._gate import Lease
from .._kinds.slot import Slot


class Target:
    __slots__ = ("_source", "lease", "name")
    lease: Callable[..., Lease[Any]]
    name: str | None

    def __init__(self, target: Any) -> None:
        if isinstance(target, Handle):
            self.lease, self.name = target.lease, target.name
        elif isinstance(target, Slot):
            self.lease, self.name = target.lease, None
        elif isinstance(target, Lease):
            self.lease, self.name = target.branch, None
        elif (handle := find_handle(target)) is not None:
            target, self.lease, self.name = handle, handle.lease, handle.name
        else:
            expected = "a handle, an object with one as .handle, a Slot or a Lease"
            raise wrong_type("target", expected, target)
        self._source = target

    def hold(self) -> Lease[Any]:
        """Take a lease that this thread holds, without waiting for a Lock or Limit."""
        if isinstance(self._source, Lease):
            return self._source.branch()
        handed = self.lease(handoff=True)
        try:
            return handed.branch()
        finally:
            handed.release()

    def resource(self, lease: Lease[Any]) -> Hashable:
        return getattr(lease, "_resource", id(self._source))
