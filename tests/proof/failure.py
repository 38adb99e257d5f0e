"""How a check reports a broken promise, also from a process of its own."""

import os
import pickle
import sys
import time
import traceback


class Failure(Exception):
    """A check found a broken promise."""


def soon(condition):
    """Whether a condition comes true. The job may be left to one of lifeguard's threads."""
    deadline = time.monotonic() + 5
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.0005)
    return condition()


def in_fork(function):
    """Call a function in a forked child, which may be left in any state. Returns its result."""
    reader, writer = os.pipe()
    sys.stdout.flush()
    if not (pid := os.fork()):
        try:
            try:
                outcome = function()
            except Failure as failure:
                outcome = Failure(str(failure))
            with open(writer, "wb") as pipe:
                pickle.dump(outcome, pipe)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        data = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if not data:
        raise ChildProcessError(f"the check itself failed, with status {status}")
    if isinstance(outcome := pickle.loads(data), Failure):
        raise outcome
    return outcome
