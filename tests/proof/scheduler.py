"""Running real threads one at a time, in an order that a schedule dictates.

A schedule is a list of turns. `Turn(1, 20)` lets thread 1 take 20 steps and then preempts it;
`Turn(1)` lets it go on until it sleeps or ends. Time is virtual: it passes only when a sleeper's
timeout is chosen to expire. A sleeper does not look again by itself, as it normally would, so a
lost wake-up shows as a deadlock.

As text, `0:18,1:89,0` is 18 steps of thread 0, 89 of thread 1, and then thread 0 until it sleeps or
ends. A schedule fits only the source that it was found on.

Two libraries were tried in place of this, and did not fit. `blanket` 1.0 plays one scripted order
of lock operations, and does not search. `frontrun` 0.7 searches, but stalled on the core's sleep,
and with that replaced could not finish a lease against a close within a test's time.
"""

import _thread
import math
import sys
import traceback
import weakref
from functools import partial
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import NamedTuple

from .failure import Failure

MOST_STEPS = 20_000
_FOR_EVER = 3600  # seconds; lifeguard cuts an endless sleep to this


class Turn(NamedTuple):
    thread: int
    steps: int | None = None


def format_schedule(turns):
    return ",".join(
        str(thread) if steps is None else f"{thread}:{steps}" for thread, steps in turns
    )


def parse_schedule(text):
    return [Turn(*map(int, turn.split(":"))) for turn in text.split(",")]


class _Place:
    """Something shared that is no Python object."""


HEAP, _CLOCK = _Place(), _Place()


class _Thread:
    def __init__(self, number):
        self.number = number
        self.go = SimpleQueue()
        self.ident = None
        self.queue = None  # what it sleeps on
        self.alarm = math.inf
        self.ended = False
        self.is_preempted = False
        self.gate_calls = 0  # those that it is inside, and that may write

    @property
    def is_awake(self):
        return not self.ended and (self.queue is None or bool(self.queue.items))


class Played:
    """What happened in one turn."""

    def __init__(self, thread):
        self.thread = thread
        self.steps = 0
        self.last_conflict = -1  # its last step that conflicts with a later one of another thread
        self.successors = {}  # once it has ended by itself: who may follow, and if that preempts
        self.rivals = {}  # the other threads that could run, and from which step on


class Run:
    """One execution of some functions, each on its own thread."""

    current = None  # while its threads run
    latest = None  # also before that, so that a race can start threads as it sets up

    def __init__(self, schedule, check, *, trace=False):
        """`check` is called after each step that changes the gate's state."""
        self.schedule = schedule
        self.played = []
        self.failure = None
        self.trace = [] if trace else None
        self.clock = 0.0
        self._threads = []
        self._running = self._turn = self._limit = None
        self._total = 0
        self._check = check
        self._inside = None  # the thread that is in a transition
        self._has_changed = False
        self._objects = {}
        self._caller = _Thread(None)
        self._caller.ident = _thread.get_ident()
        Run.latest = self

    def execute(self, functions):
        """After a failure, threads stay frozen where they were: the process is of no more use."""
        for function in functions:
            self.spawn(function)
        Run.current = self
        self._pass_on(self._choices())
        self._wait_for_turn(self._caller)
        self._objects.clear()
        for thread in self._threads:
            if thread.ended:
                thread.go.put(None)

    def spawn(self, function):
        """Returns the new thread's ident."""
        thread = _Thread(len(self._threads))
        self._threads.append(thread)
        self.note_rivals()

        def main():
            nonlocal function
            self._wait_for_turn(thread)
            try:
                function()
            except BaseException:
                self.fail(f"thread {thread.number} raised\n{traceback.format_exc()}")
            function = None
            self.step(HEAP, None, True)  # what it referred to may be gone
            thread.ended = True
            self._end_turn()
            while Run.current is self:
                thread.go.get()

        thread.ident = _thread.start_new_thread(main, ())
        return thread.ident

    def step(self, obj, name, writes):
        if self._inside == _thread.get_ident():
            self._has_changed |= writes
            self._record(obj, name, writes)
        elif self._take_step():
            self._record(obj, name, writes)
            if self._running.gate_calls:  # the C gate may go on before the next step
                self._record(HEAP, None, True)

    def call_gate(self, writes, function, args, kwargs):
        self.step(HEAP, None, writes)
        me = self._running
        if not writes or me.ident != _thread.get_ident():
            return function(*args, **kwargs)
        me.gate_calls += 1
        try:
            return function(*args, **kwargs)
        finally:
            me.gate_calls -= 1
            if broken := self._broken_invariant():
                self.fail(broken)

    def begin_transition(self):
        """All its accesses count as one step."""
        if self._take_step():
            self._inside, self._has_changed = _thread.get_ident(), False

    def end_transition(self):
        """Returns the invariant that it has broken, if any."""
        self._inside = None
        return self._broken_invariant() if self._has_changed else None

    def _broken_invariant(self):
        # What comes before the schedule's last turn was checked in the run that it was made from.
        if len(self.played) >= len(self.schedule):
            Run.current = None
            try:
                self._check()
            except AssertionError as error:
                return f"an invariant is broken: {error}"
            Run.current = self
        return None

    def _take_step(self):
        """Let the others run first, if the schedule says so. False on a thread that has no part."""
        me = self._running
        if me is None or me.ident != _thread.get_ident():
            if not self._hold_back():
                return False
            me = self._running
        if self._turn.steps == self._limit:
            me.is_preempted = True
            self._pass_on(self._choices())
            self._wait_for_turn(me)
        self._total += 1
        if self._total > MOST_STEPS:
            self.fail("the threads never finish")
        if self.trace is not None:
            self.trace.append((me.number, _where()))
        self._turn.steps += 1
        return True

    def sleep(self, queue, seconds):
        me = self._running
        me.queue, me.alarm = queue, self.clock + seconds
        self._end_turn()
        self._wait_for_turn(me)
        if not queue.items:
            self.step(_CLOCK, None, True)
            self.clock = max(self.clock, me.alarm)
        self.step(queue, None, True)

    def _wait_for_turn(self, thread):
        while self._running is not thread:
            thread.go.get()

    def _hold_back(self):
        """Make a thread that is out of turn wait. Returns whether it then has a turn.

        A free-threaded interpreter may leave an object to the thread that made it, which frees it,
        and calls its weak references' callbacks, at whatever line it has reached.
        """
        for thread in [*self._threads, self._caller]:
            if thread.ident == _thread.get_ident() and not thread.ended:
                self._wait_for_turn(thread)
                return thread is not self._caller
        return False

    def _record(self, obj, name, writes):
        # An object is held weakly if it can be, since its end may be part of the race.
        entry = self._objects.get(id(obj))
        if entry is None or entry[0]() is not obj:
            is_weak = type(obj).__weakrefoffset__
            entry = self._objects[id(obj)] = (weakref.ref(obj) if is_weak else lambda: obj), {}
        turn = self._turn
        accesses = entry[1].setdefault(name, {})
        for (earlier, wrote), index in accesses.items():
            if (
                (writes or wrote)
                and earlier.thread != turn.thread
                and index > earlier.last_conflict
            ):
                earlier.last_conflict = index
        accesses[turn, writes] = turn.steps - 1

    def _choices(self):
        """Who can run now, and whether that takes a preemption, as an early timeout does.

        The first is the default. A thread that was preempted waits until the others cannot go on.
        """
        in_order = sorted(self._threads, key=attrgetter("is_preempted"))
        awake = [thread.number for thread in in_order if thread.is_awake]
        timed = [t for t in self._threads if t.queue and not t.is_awake and t.alarm < math.inf]
        choices = dict.fromkeys(awake, False)
        for thread in sorted(timed, key=lambda thread: thread.alarm):
            choices[thread.number] = bool(choices)
        return choices

    def note_rivals(self):
        if self._turn is not None:
            for number in self._choices():
                if number != self._turn.thread:
                    self._turn.rivals.setdefault(number, self._turn.steps)

    def _end_turn(self):
        self._turn.successors = choices = self._choices()
        if choices:
            self._pass_on(choices)
        elif asleep := [thread for thread in self._threads if not thread.ended]:
            frames = sys._current_frames()
            stacks = [
                f"thread {thread.number} sleeps at\n"
                + "".join(traceback.format_stack(frames[thread.ident])[-14:-3])
                for thread in asleep
            ]
            self.fail("deadlock\n" + "".join(stacks))
        else:
            self._finish()

    def _pass_on(self, choices):
        index = len(self.played)
        is_dictated = index < len(self.schedule)
        number, self._limit = self.schedule[index] if is_dictated else Turn(next(iter(choices)))
        if number not in choices:
            self.fail(f"the schedule does not fit: thread {number} cannot run in turn {index}")
        thread, self._turn = self._threads[number], Played(number)
        thread.queue, thread.is_preempted = None, False
        self.played.append(self._turn)
        self.note_rivals()
        self._running = thread
        thread.go.put(None)

    def _finish(self):
        Run.current, self._running = None, self._caller
        self._caller.go.put(None)

    def fail(self, failure):
        self.failure = failure
        self._finish()
        if _thread.get_ident() == self._caller.ident:
            raise Failure(failure)
        SimpleQueue().get()


_PLUMBING = (".scheduler", ".watching", ".c_gate", ".transition")


def _where():
    frame = sys._getframe()
    while frame.f_back and frame.f_globals["__name__"].endswith(_PLUMBING):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def step(obj, name, writes):
    """Called before each access to `obj`, or to its attribute `name`."""
    if run := Run.current:
        run.step(obj, name, writes)


def in_gate(writes, function, /, *args, **kwargs):
    """Call an entry point of the C gate."""
    if run := Run.current:
        return run.call_gate(writes, function, args, kwargs)
    return function(*args, **kwargs)


def spawn(function, arguments=()):
    return Run.latest.spawn(partial(function, *arguments))


def alone(function):
    """Run part of a race's set-up or end, with the threads that it starts, under one schedule."""
    outer, run = Run.latest, Run([], bool)
    run.execute([function])
    Run.latest = outer
    if run.failure:
        raise Failure(run.failure)


def now():
    step(_CLOCK, None, False)
    return Run.current.clock if Run.current else 0.0


def pause(seconds):
    Run.current.sleep(Queue(), seconds)


class Queue:
    """Stands in for a SimpleQueue."""

    def __init__(self):
        self.items = []

    def put(self, item=None):
        step(self, None, True)
        self.items.append(item)
        if run := Run.current:
            run.note_rivals()

    def get(self, timeout=math.inf):
        step(self, None, True)
        while not self.items:
            assert Run.current is not None, "sleeping with no thread left that could wake this one"
            Run.current.sleep(self, math.inf if timeout >= _FOR_EVER else timeout)
            if not self.items and timeout < _FOR_EVER:
                raise Empty
        return self.items.pop(0)

    def empty(self):
        step(self, None, False)
        return not self.items

    def get_nowait(self):
        step(self, None, True)
        if not self.items:
            raise Empty
        return self.items.pop(0)


class RLock:
    def __init__(self):
        self._free = Queue()
        self._free.items.append(None)
        self._holders = []

    def __enter__(self):
        if _thread.get_ident() not in self._holders:
            self._free.get()
        self._holders.append(_thread.get_ident())

    def is_held_here(self):
        return _thread.get_ident() in self._holders

    def __exit__(self, *exc_info):
        self._holders.pop()
        if not self._holders:
            self._free.put()


class GateMutex:
    """Stands in for the twin's mutex, and makes each transition one step."""

    def __init__(self, mutex):
        self._mutex = mutex

    def acquire(self):
        if run := Run.current:
            run.begin_transition()
        self._mutex.acquire()

    def release(self):
        """With the mutex held, the check cannot set off the waiters that the transition woke."""
        run = Run.current
        broken = run and run.end_transition()
        self._mutex.release()
        if broken:
            run.fail(broken)
