"""Trying every schedule of a race, up to a number of preemptions.

Preempting a thread before a step gives the same result as preempting it after that step, unless the
step conflicts with something that another thread then does. So each turn is first played to its
end, and then cut ever shorter: each time just before its last step that had a conflict in any run
of the previous length. `every_step=True` turns this saving off, and a test compares the two.

When a thread sleeps or ends, any other may follow at no cost in preemptions. With many threads
those choices multiply, so they can be bounded too: a *detour* is any choice but the scheduler's
default.
"""

import gc
import linecache
import math
import os
import sys
from itertools import groupby

from lifeguard._core import cancel, deadlock, dispatch, failures
from lifeguard._gate import gate, invariants
from lifeguard._platform.threads import task_numbers
from lifeguard._platform.timer import timer

from .failure import Failure
from .ledger import LOG, Ledger
from .patching import divert_threads, forget_nodes
from .races import RACES
from .scheduler import Run, Turn, format_schedule, parse_schedule, spawn

_nodes = {}  # those of the current run, also once they are DONE

# What the core lists while it is at work, and must have struck out by the end.
_TABLES = {
    "a sleep": deadlock._sleeps,
    "an errand": dispatch._errands,
    "a repeater": cancel._repeaters,
    "a waiting close": failures.awaited,
}


def _note_nodes():
    _nodes.update(dict.fromkeys(gate.nodes()))


def _check_invariants():
    _note_nodes()
    invariants.check(_nodes)


def _start_afresh():
    _nodes.clear()
    forget_nodes()  # an earlier run may have abandoned some
    task_numbers.clear()
    timer.reset()
    divert_threads(spawn)  # a new thread for each task; the cache of threads has races of its own


def _play(race, run):
    """Returns the outcome: the order of the race's events."""
    _start_afresh()
    ledger = Ledger()
    sys.unraisablehook = lambda event: ledger.require(False, f"ignored: {event.exc_value!r}")
    script = RACES[race](ledger)
    threads = next(script)
    _note_nodes()
    run.execute(threads)
    del threads
    if not (run.failure or ledger.violations):
        next(script, None)
        ledger.balance()
        for what, table in _TABLES.items():
            ledger.require(not table, f"{what} is still listed")
    for_latecomers = ("leaked", "a callback did not run")
    logged = [message for message in LOG if not message.startswith(for_latecomers)]
    LOG.clear()
    if faults := [*ledger.violations, *logged, *filter(None, [run.failure])]:
        command = f"python -m tests.proof replay {race} {format_schedule(run.schedule)}"
        raise Failure("\n".join([*faults, f"To see it again: {command}"]))
    return tuple(ledger.events)


def replay(race, schedule):
    """Run one schedule, and print the lines on which each thread took steps."""
    run = Run(parse_schedule(schedule), _check_invariants, trace=True)
    try:
        return ", ".join(_play(race, run))
    finally:
        for (thread, (path, line)), _ in groupby(run.trace):
            place = f"{os.path.basename(path)}:{line}"
            print(thread, f"{place:18}", linecache.getline(path, line).strip(), flush=True)


def _stay_on_one_core():
    """Only one thread runs at a time, and waking the next on another core is slow."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[os.getpid() % len(cores)]])


class Exploration:
    def __init__(self, race, preemptions, detours=math.inf, *, every_step=False):
        self.schedules = 0
        self.outcomes = set()
        self._race = race
        self._every_step = every_step
        _stay_on_one_core()
        run = self._play([Turn(0)])
        self._search([Turn(0)], preemptions, detours, run)
        for thread, since in run.played[0].rivals.items():
            if since == 0:
                self._search([Turn(thread)], preemptions, detours)

    def _play(self, schedule):
        if self.schedules % 200 == 0:
            gc.collect()
        self.schedules += 1
        run = Run(schedule, _check_invariants)
        self.outcomes.add(_play(self._race, run))
        return run

    def _search(self, schedule, budget, detours, run=None):
        """Try all that can follow once the last turn of `schedule` has begun.

        Returns, for each earlier turn, its last step that had a conflict in any of those runs.
        """
        run = run or self._play(schedule)
        *earlier, last = schedule
        turn = run.played[len(earlier)]
        conflicts = [played.last_conflict for played in run.played[: len(schedule)]]

        def follow(*arguments):
            conflicts[:] = map(max, conflicts, self._search(*arguments))

        for order, (thread, preempts) in enumerate(turn.successors.items()):
            is_detour = order > 0 and not preempts
            if budget >= preempts and detours >= is_detour:
                longer = [*schedule, Turn(thread)]
                follow(longer, budget - preempts, detours - is_detour, None if order else run)

        steps = turn.steps
        while budget and (steps := steps - 1 if self._every_step else conflicts[-1]) > 0:
            conflicts[-1] = -1
            for thread, since in turn.rivals.items():
                if since <= steps:
                    follow([*earlier, Turn(last.thread, steps), Turn(thread)], budget - 1, detours)
        return conflicts[:-1]
