"""The errors of runs and loads."""

import traceback

from lifeguard import CallCancelledError, DeadlineError, deadline


def stop_error(subject: str) -> CallCancelledError:
    """The error for something that was stopped on this thread: by its deadline, or otherwise."""
    with deadline(None) as request:
        try:
            request.check()
        except DeadlineError:
            return DeadlineError(f"{subject} passed its deadline")
        except CallCancelledError:
            pass
    return CallCancelledError(f"{subject} was cancelled")


def empty_frames(error: BaseException) -> None:
    """Stop an error that is kept from keeping the model, or the session, through its traceback."""
    seen = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__cause__
