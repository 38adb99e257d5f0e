"""What a forked child does with the handles that it inherits.

Their resources belong to the parent: the threads that a destructor would join are gone, and the
files that it would flush are shared. So the child drops every destructor, and keeps every value
from deallocation, since that can be a destructor too.

Our at-fork handler is not the first code to run in the child. CPython first clears the other
threads' locals, which can drop handles, and earlier handlers come next. So whatever makes or
destroys a handle while a fork is in progress calls `notice_fork` itself.
"""

import os
from dataclasses import replace
from functools import partial

from . import log
from .lock import reset_locks
from .node import DONE, Fate, all_nodes, claims, kept, lots
from .state import forever, here, process


def notice_fork() -> None:
    """Take stock, if this is a new child."""
    if process.pid == os.getpid():
        return
    for node in all_nodes():
        options = node.options
        forever.append((node.value, node.destroy, options, kept.get(node)))
        node.destroy = None
        if not node.is_invalid and node.stage != DONE and node.fate is not Fate.DETACHED:
            node.fate = Fate.CLOSED_IN_PARENT if node.closed else Fate.INHERITED
        cancel = options.cancel if options.reuse else None
        if options.cancel or options.status or options.place:
            node.options = replace(options, cancel=cancel, status=None, place=None)
        node.forget_others()
        if not options.reuse:
            node.slow = True
            node.close()
    for node, claim in list(claims.items()):
        if claim[0] is not here.thread:
            claims.pop(node, None)
    lots.clear()
    reset_locks()
    log.backlog.clear()
    process.exiting, process.halted = None, False
    process.pid = os.getpid()
    process.forks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=partial(process.forks.append, None),
        after_in_parent=process.forks.pop,
        after_in_child=notice_fork,
    )
