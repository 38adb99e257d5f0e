"""Calls that can be stopped, and the deadline of a whole request.

entry     call, submit and acall
job       a call that waits in a queue for another thread; `future` shows one as a Future
running   a call: a deadline of its own, a lease, and a `cancel` that `stopper` repeats
request   Deadline: who is stopped, and why
target    what a call is made on
hub       futures under gevent
"""

from .entry import acall, call, submit
from .request import Deadline, deadline

__all__ = ["Deadline", "acall", "call", "deadline", "submit"]
