"""What both twins and the core agree on. `c/gate.h` repeats the numbers."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol, TypeAlias

from .._errors import BusyError
from .holder import Holder

# A node's state.
OPEN, CLOSED, DESTROYING, ENDING, DONE = range(5)

# Why its destructor will not run, or 0.
DETACHED, TRANSFERRED, INHERITED, ABANDONED = range(1, 5)

# A lease's role.
CALL = 0  # a user's: refused by a closed node
PIN = 1  # ours: granted until the node is claimed
CALLBACK = 2  # C is calling back: granted until the destructor has returned
CLEANUP = 3  # a destructor or status function runs, and may lease what the node depends on
HOOK = 4  # a cancel hook runs, with the same right

# How many callbacks may overlap the earlier ones, once only callbacks hold a closed node. Later
# ones are refused until the destructor starts, or they could put it off for ever.
MOST_OVERLAPS = 8

# How far `mark` reaches: the nodes alone, all that they own, or that but for what is owned by a
# node that `retires` and has calls in flight.
ALONE, OWNED, GRACEFUL = range(3)

# What `obstacle` says of a closed node: it can be destroyed; it is DONE or abandoned; it has
# leases; its destructor is running; it has dependants.
READY, GONE, LEASED, CLAIMED, NEEDED = range(5)

# What `relink` answers.
RELINKED, CYCLE, REFUSED = range(3)

# How `relink` changes an edge.
NEED, NEED_EVEN_IF_CLOSED, OWNER, TRANSFER = range(4)

Wake: TypeAlias = Callable[[], object]

# One lease, as others may see it: its holder (None for queued work), its role, an audit's note.
LeaseInfo: TypeAlias = tuple[Holder | None, int, Any]

# A lease that is in somebody's way: its holder, and whether only that holder can end it. That is so
# unless a user has taken it and not entered it, and so may have passed it on.
Hold: TypeAlias = tuple[Holder | None, bool]

# A cancelled call's `on_cancel`, under the key "function". The canceller and the release each try
# to set the key "taken", so the hook either runs once or never starts.
Hook: TypeAlias = dict[str, Any]


class Reentered(BusyError):
    """Raised only by the Python twin, to a finalizer or signal handler that came mid-transition."""


class Policy(Protocol):
    """What the gate asks of the core, always outside a transition. See `_core/policy.py`."""

    PLAIN: Any  # the options of a node that is DONE
    MAIN_THREAD: int  # its ident, at import

    # If this holds an object, the object's `_cover` is given each new call that has a hook. It
    # holds None while a destructor runs.
    canceller: ContextVar[Any]

    def check_hook(self, on_cancel: object) -> None:
        """Raise unless this can be a call's hook."""

    def refused(self, handle: Any, handoff: bool) -> Any:
        """A closed node refused a call. Return a lease all the same, or raise."""

    def admitted(self, lease: Any, on_cancel: Wake | None) -> Any:
        """A new lease is in line, tracked or audited. Return the lease to use."""

    def entered(self, lease: Any) -> None:
        """A lease that is being entered is in line, or on a tracked node."""

    def entered_twice(self, node: Any) -> NoReturn:
        """A lease that is held was entered again."""

    def check_result(self, result: object) -> None:
        """Raise if the result of a guarded call would run code after its leases have ended."""

    def error_to_raise(
        self, caught: list[BaseException], own: BaseException | None
    ) -> BaseException:
        """Callbacks failed during a guarded call, whose function may have raised `own` too."""

    def lapsed(self, node: Any) -> NoReturn:
        """A released or inherited lease was used."""

    def cancel(self, lease: Any) -> None:
        """Implement `Lease.cancel`."""

    def disarm(self, hook: Hook, may_wait: bool) -> None:
        """A cancelled call is being released: its hook must not start, or must end first."""

    def cut_off(self) -> None:
        """The `with` block of a cancelled call has been left."""

    def failed(self, node: Any, error: BaseException, failures: Any) -> None:
        """A destructor raised. Its node is not yet DONE."""

    def dropped(self, node: Any) -> None:
        """The handle of an open node has been collected."""

    def as_collector(self, function: Callable[[Any], object], argument: Any) -> None:
        """Call a function on behalf of a collected lease."""

    def aside(self, waiter: Wake) -> None:
        """Call a waiter, but not on this thread, which is inside a callback from C."""
