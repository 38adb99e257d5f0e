"""One call of a function under a lease, and how it is stopped.

A call is a deadline of its own, current while the function runs. So its timeout, its future and a
close all reach whatever the function calls in turn.

Most calls are never stopped, so the `Stopper` of `cancel` is made only by the stop:

    the caller      clear `_running`, then end the stopper if there is one
    the canceller   make the stopper, then start it only if `_running`

Whichever way those interleave, no attempt outlasts the call.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from .._core.arguments import RUNS_LATER, runs_later, wrong_type
from .._core.cancel import as_hook
from .._core.context import current_request
from .._core.leases import can_be_cancelled
from .._core.results import check_result
from .._errors import CallCancelledError
from .._gate import Lease
from .._platform.interrupts import always
from .request import Deadline, Reason, stop_error
from .stopper import Stopper
from .target import KINDS, name_of, target_behind

Function = Callable[[Any], Any]


class Call(Deadline):
    __slots__ = (
        "_cancel",
        "_function",
        "_is_on_wrapper",
        "_lease",
        "_running",
        "_stopper",
        "_target",
        "_value",
    )
    _value: Any

    def __init__(
        self, target: Any, function: Function, timeout: float | None, cancel: Function | None
    ) -> None:
        self._target: Any = target if isinstance(target, KINDS) else target_behind(target)
        self._is_on_wrapper = self._target is not target
        self._function: Any = _plain("function", function)
        self._cancel = None if cancel is None else _plain("cancel", cancel)
        Deadline.__init__(self, timeout)
        self._lease: Lease[Any] | None = None
        self._stopper: Stopper | None = None
        self._running = False

    def run_here(self) -> Any:
        target, outer, lease = self._target, current_request.get(), None
        try:
            self.__enter__()
            take = target.branch if isinstance(target, Lease) else target.lease
            with (lease := take(on_cancel=self._on_cancel)) as value:
                self._lease = lease
                return self._perform(lease, value)
        except BaseException:
            if lease is not None:  # on Python 3.14, Ctrl-C can skip even an `__exit__` in C
                lease.release()
            self.cancel()
            raise
        finally:
            current_request.set(outer)  # first, and in C: Ctrl-C must not leave this call current
            self._let_go()

    def _let_go(self) -> None:
        """A context that the function copied may keep this call alive."""
        self._is_left, self._thread = True, 0
        self._target = self._function = self._cancel = None
        self._lease = self._value = self._stopper = None

    def cancel(self) -> None:
        """A hook that raises, on a call inside this one, does not keep this one from stopping."""
        always(partial(Deadline.cancel, self), self._cancel_lease)

    def _cancel_lease(self) -> None:
        lease = self._lease
        if lease is not None and self._outcome and self._outcome[0] is not None:
            lease.cancel()

    def _find_parent(self, current: Deadline | None) -> Deadline | None:
        return None if current is None else current._in_force()

    def _on_time(self) -> None:
        self.cancel()
        # A destructor's lease on what is closed cannot be cancelled, yet its timeout must hold.
        if (lease := self._lease) is not None and not can_be_cancelled(lease):
            as_hook(lease, self._on_cancel)

    def _cover(self, lease: Any) -> None:
        """The call's own lease comes first, and needs no cover: `cancel` knows it."""
        if self._lease is not None or self._target is None:
            Deadline._cover(self, lease)

    def _perform(self, lease: Lease[Any], value: Any) -> Any:
        """Call the function, under the lease. One that returns keeps its result, even if late."""
        if self._is_on_wrapper and hasattr(type(value), "__leased__"):
            value = value.__leased__(lease)
        self._value = value
        if lease.cancelled:  # a close flags every lease, and then runs their hooks one by one
            self.cancel()
        try:
            try:
                self._running = True
                if (reason := self._reason()) is not None:
                    raise self._error(reason)
                result = self._function(value)
                check_result(result)
            finally:
                self._running = False
                if (stopper := self._stopper) is not None:
                    stopper.end()
        except BaseException as error:
            self._running = False  # again, as Ctrl-C may have cut the block above short
            if (stopper := self._stopper) is not None:
                stopper.end()
            if not isinstance(error, Exception):
                raise
            if lease.cancelled:  # another call's hook may have interrupted the whole resource
                self.cancel()
            if (reason := self._reason()) is not None and self._explains(error):
                raise self._error(reason) from error
            raise
        if stopper is not None and stopper.failure is not None:
            raise self._error(self._reason() or CallCancelledError) from stopper.failure
        self._end()
        return result

    def _explains(self, error: BaseException) -> bool:
        """Whether the stop is what made the function fail, though its error does not say so."""
        if isinstance(error, CallCancelledError):
            return False
        if self._cancel is not None:
            return True
        seen = set()  # another package may have wrapped the error of a call inside this one
        cause: BaseException | None = error
        while cause is not None and id(cause) not in seen:
            if isinstance(cause, CallCancelledError):
                return True
            seen.add(id(cause))
            cause = cause.__cause__ or cause.__context__
        return False

    def _error(self, reason: Reason) -> CallCancelledError:
        failure = self._stopper and self._stopper.failure
        detail = "" if failure is None else f", and its cancel function raised {failure!r}"
        return stop_error(reason, self._describe(), detail)

    def _describe(self) -> str:
        subject = self._lease or self._target
        return "the run" if subject is None else f"the run of {name_of(subject)!r}"

    def _on_cancel(self) -> None:
        """The lease's hook, which runs at most once."""
        self.cancel()
        # If the function has yet to begin, it will see the stop, and not begin.
        if self._running and (cancel := self._cancel) is not None and (lease := self._lease):
            self._stopper = stopper = Stopper(partial(cancel, self._value), lease)
            if self._running:
                stopper.start()


def _plain(parameter: str, function: Function) -> Function:
    if not callable(function):
        raise wrong_type(parameter, "callable", function)
    code = getattr(function, "__code__", None)  # the usual case, without a call
    if runs_later(function) if code is None else code.co_flags & RUNS_LATER:
        raise TypeError(
            f"{parameter} cannot be a generator or async function: its body would run after the "
            "lease has ended"
        )
    return function
