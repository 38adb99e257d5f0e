"""Calls that can be stopped, and the deadline of a whole request.

    entry      call, submit and acall
    job        a call that waits in a queue for another thread; `future` shows one as a Future
    running    a call: a deadline of its own, a lease, and a `cancel` that is repeated
    repeater   that repetition, and how it ends
    request    Deadline: who is stopped, and why
    timer      the thread that expires deadlines
    workers    the threads that run jobs

Apart from the repeater's, nothing here takes a lock: a signal handler could re-enter it, and
Ctrl-C or a fork could leave it held.
"""

from .entry import acall, call, submit
from .request import Deadline, deadline

__all__ = ["Deadline", "acall", "call", "deadline", "submit"]
