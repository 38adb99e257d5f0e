"""A handle whose resource can end by itself, as a process can. It then closes, and says why."""

from collections.abc import Callable
from typing import TypeVar

from .._errors import ClosedError
from .close import close_logging_errors, retire
from .handle import Handle
from .node import ServiceNode

T_co = TypeVar("T_co", covariant=True)


class _MortalNode(ServiceNode):
    __slots__ = ("why",)
    why: str

    def refusal(self, subject: str = "") -> BaseException:
        error, why = super().refusal(subject), getattr(self, "why", None)
        if why is None or type(error) is not ClosedError:
            return error
        return ClosedError(f"{subject}{self.name!r} is closed: {why}")


class Mortal(Handle[T_co]):
    __slots__ = ()
    _node_type = _MortalNode

    def _closer(self) -> Callable[[str], None]:
        """A function that closes it for a reason, gracefully, and does not keep it alive."""
        node = self._node
        assert isinstance(node, _MortalNode)

        def close(why: str) -> None:
            if not node.closed:
                node.why = why
                retire([node])

        return close

    def _close_quietly(self) -> None:
        """For a caller that has an error of its own to raise."""
        close_logging_errors([self._node], cancel=True)
