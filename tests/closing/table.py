"""The cases, and what must be seen in each. Nothing here names a kind."""

from itertools import product
from typing import NamedTuple

WAYS = ["close", "aclose", "owner", "drop", "exit"]
STATES = ["idle", "leased", "queued"]  # "queued" is a call in flight, and work waiting behind it


class Case(NamedTuple):
    """At the exit, `cancel` is the plain exit. Without it, a graceful close has come first."""

    way: str
    cancel: bool
    state: str

    def __str__(self):
        return f"{self.way}, {'cancelling' if self.cancel else 'graceful'}, {self.state}"


def cases():
    every = map(Case._make, product(WAYS, [True, False], STATES))
    return [case for case in every if not (case.way == "drop" and case.cancel)]


def cancels(case, kind):
    return case.cancel and not (case.way == "exit" and kind.accepts_work_for_good)


def expected(case, kind):
    row = {
        "destructors before the last call ended": [],
        "destructors in the end": sorted(kind.destructors),
        "destructors on the event loop": [],
    }
    if case.way != "drop":  # which leaves nothing to call, and nobody to wait
        row["destructors when the close returned"] = sorted(kind.destructors)
        row["a new call afterwards"] = "refused"
    if case.way != "drop" and case.state != "idle":
        row["a new call meanwhile"] = "refused"
    if case.state != "idle":
        row["the call in flight"] = "stopped" if cancels(case, kind) else "finished"
    if case.state == "queued":
        row["the queued work"] = "never began" if cancels(case, kind) else "finished"
    return row
