"""The errors that lifeguard raises."""

from collections.abc import Iterable


class LifeguardError(Exception):
    """The base of every error that lifeguard defines."""

    __module__ = "lifeguard"


class ClosedError(LifeguardError, RuntimeError):
    """A handle was used after its close began, or a lease after its release."""

    __module__ = "lifeguard"


class ForkedError(ClosedError):
    """A handle was used in a process that inherited it through fork."""

    __module__ = "lifeguard"


class BusyError(LifeguardError, TimeoutError):
    """A close ran out of time, or a detach found the resource in use."""

    __module__ = "lifeguard"


class CallCancelledError(LifeguardError):
    """A call was stopped by a cancel or a close."""

    __module__ = "lifeguard"


class DeadlineError(CallCancelledError, TimeoutError):
    """A call was stopped because its time ran out."""

    __module__ = "lifeguard"


class CrashedError(LifeguardError):
    """A worker process died, or passed its memory limit, during a call."""

    __module__ = "lifeguard"


class DestroyError(LifeguardError):
    """Destructors raised. The rest still ran, and `errors` holds the exceptions in order."""

    __module__ = "lifeguard"

    def __init__(self, message: str, errors: Iterable[BaseException] = ()) -> None:
        super().__init__(message)
        self.errors: list[BaseException] = list(errors)
