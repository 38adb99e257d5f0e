"""Races within the cache of threads, a lane and the timer."""

from functools import partial

from lifeguard._platform import threads as module
from lifeguard._platform.lanes import Lane, Lanes
from lifeguard._platform.threads import LINGER, ThreadCache, threads
from lifeguard._platform.timer import TICK, Later, timer

from ..scheduler import Queue, now, pause, spawn
from .parts import race


def _require_each_once(ledger, *names):
    ledger.require(sorted(ledger.events) == sorted(names), f"the tasks that ran: {ledger.events}")


def _task(ledger, name):
    return partial(ledger.events.append, name)


@race
def start_against_a_thread_that_is_leaving(ledger):
    cache = ThreadCache()

    def start_two():
        cache.start(_task(ledger, "first"))
        pause(LINGER)
        cache.start(_task(ledger, "second"))

    yield [start_two]
    _require_each_once(ledger, "first", "second")
    ledger.require(not cache._idle, "a thread that has ended is listed as idle")


@race
def two_starts_for_one_idle_thread(ledger):
    """The first task waits for the second, which must therefore get a thread of its own."""
    cache, is_idle, has_run = ThreadCache(), Queue(), Queue()

    def start_two():
        cache.start(bool, is_idle.put)
        is_idle.get()
        cache.start(has_run.get)
        cache.start(has_run.put)

    yield [start_two]


def _refuse_a_thread(*_):
    raise RuntimeError("can't start new thread")


@race
def failed_start_against_a_thread_that_comes_free(ledger):
    """A task is refused or it runs, and never both."""
    cache, accepted = ThreadCache(), ["first"]
    cache.start(_task(ledger, "first"))

    def start():
        if cache.start(_task(ledger, "second")):
            accepted.append("second")

    module.start_new_thread = _refuse_a_thread
    yield [start]
    module.start_new_thread = spawn
    _require_each_once(ledger, *accepted)


@race
def task_against_a_thread_that_leaves_its_lane(ledger):
    lane, running = Lane(1, threads.start), []

    def task(name):
        running.append(None)
        ledger.require(len(running) == 1, "the lane is too wide")
        ledger.events.append(name)
        running.pop()

    yield [partial(lane.start, partial(task, name)) for name in "ab"]
    _require_each_once(ledger, "a", "b")
    ledger.require(len(lane._vacancies) == 1, "a vacancy was lost or gained")


@race
def task_against_a_lane_that_is_being_unlisted(ledger):
    lanes = Lanes(1, threads.start)
    lanes.start("key", _task(ledger, "a"))
    yield [partial(lanes.start, "key", _task(ledger, "b"))]
    _require_each_once(ledger, "a", "b")
    ledger.require(not lanes.by_key, "an idle lane is still listed")


def _alarm(ledger, name, when):
    def on_time():
        ledger.require(now() >= when, f"{name} went off early")
        ledger.events.append(name)

    return Later(on_time)


@race
def alarm_against_a_timer_that_is_leaving(ledger):
    timer.watch(_alarm(ledger, "first", 0), 0)

    def watch():
        pause(TICK)
        timer.watch(_alarm(ledger, "second", 1), 1)

    yield [watch]
    _require_each_once(ledger, "first", "second")


@race
def alarm_against_a_timer_that_is_dozing_off(ledger):
    """The timer would sleep for a day, which here is for ever."""
    day = 86400
    timer.watch(distant := _alarm(ledger, "distant", day), day)

    def watch_and_wait():
        pause(TICK)
        rung = Queue()
        timer.watch(Later(rung.put), 1)
        rung.get()
        timer.forget(distant)

    yield [watch_and_wait]
    _require_each_once(ledger)


@race
def forget_against_the_timers_look(ledger):
    timer.watch(alarm := _alarm(ledger, "alarm", 1), 1)
    in_time = []

    def forget():
        timer.forget(alarm)
        in_time.append(now() < 1)

    yield [forget]
    ledger.require(not (in_time[0] and ledger.events), "a forgotten alarm went off")
