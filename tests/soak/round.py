"""One round: threads, asyncio and Trio loops, and a main thread that gets Ctrl-C and forks."""

import contextlib
import faulthandler
import gc
import json
import logging
import os
import random
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import CancelledError

import anyio

import lifeguard
import lifeguard.audit
from tests.soak import actions, memory
from tests.soak.memory import fail, owed
from tests.soak.world import PlannedError, World

ENDINGS = ["exit", "close", "shutdown"]
STUCK = 30  # seconds

_PACKAGE = os.path.dirname(lifeguard.__file__)


class Round:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.counts = Counter()
        self.worlds = [World(self.rng)]  # the current one is first: with no GIL, `[-1]` can miss
        self.is_on = True
        self.may_interrupt = False
        self._threads = []

    def start(self):
        for _ in range(3):
            self._start(self._act_on_a_thread)
        for backend in "asyncio", "trio":
            self._start(lambda rng, backend=backend: anyio.run(self._serve, rng, backend=backend))

    def _start(self, actor):
        thread = threading.Thread(
            target=actor, args=[random.Random(self.rng.random())], daemon=True
        )
        thread.start()
        self._threads.append(thread)

    def stop(self):
        self.is_on = False
        for thread in self._threads:
            thread.join(STUCK)
            if thread.is_alive():
                fail(f"a thread is stuck:\n{lifeguard.audit.snapshot().tree()}", with_threads=True)

    def _goes_on(self):
        return self.is_on and not lifeguard.exiting()

    @contextlib.contextmanager
    def _judging(self, action, world):
        self.counts[action.__name__] += 1
        try:
            yield
        except (lifeguard.CallCancelledError, CancelledError, PlannedError):
            self.counts["stopped"] += 1
        except SystemExit:
            if not lifeguard.exiting():
                fail(traceback.format_exc())
        except Exception as error:
            if lifeguard.exiting() and "new thread" in str(error):  # early versions of 3.12
                return
            is_over = world.is_ending or lifeguard.exiting()
            if not (is_over and isinstance(error, lifeguard.ClosedError)):
                fail(traceback.format_exc())

    # Threads

    def _act_on_a_thread(self, rng):
        while self._goes_on():
            self._act(rng, actions.OF_THREADS)

    def _act(self, rng, choices):
        action = self.replace_the_world if rng.random() < 0.01 else rng.choice(choices)
        world = self.worlds[0]
        with self._judging(action, world), lifeguard.deadline(actions.a_timeout(rng) or None):
            action(rng, world)

    def replace_the_world(self, rng, _world):
        self.worlds.insert(0, World(rng))
        old = self.worlds.pop()
        old.is_ending = True
        for each in rng.sample(old.closeables(), rng.choice([0, 2, 4, 4])):  # the rest are dropped
            actions.close_somehow(rng, each)

    def act_on_the_main_thread(self, seconds):
        choices = [*actions.OF_THREADS, actions.collect]
        can_interrupt = hasattr(signal, "setitimer")
        if can_interrupt:
            signal.signal(signal.SIGALRM, self._interrupt)
            signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            if hasattr(os, "fork") and self.rng.random() < 0.01:
                self._act(self.rng, [actions.fork])
            try:
                self.may_interrupt = self.rng.random() < 0.6
                self._act(self.rng, choices)
            except KeyboardInterrupt:
                self.counts["interrupts"] += 1
            self.may_interrupt = False
        if can_interrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _interrupt(self, _signal, frame):
        """At most once in an action, and anywhere in lifeguard's own code."""
        if not (self.may_interrupt and frame.f_code.co_filename.startswith(_PACKAGE)):
            return
        for each, _ in traceback.walk_stack(frame):
            # A destructor that is interrupted counts as run. A proxy's is a `Member`, and
            # a cache's is `_close`.
            name = each.f_code.co_qualname
            if name.startswith(("Block.", "Member.__call__", "Wrapper.")) or name == "_close":
                return
        self.may_interrupt = False
        raise KeyboardInterrupt

    # Tasks

    async def _serve(self, rng):
        while self._goes_on():
            async with anyio.create_task_group() as tasks:
                for _ in range(4):
                    tasks.start_soon(self._request, random.Random(rng.random()))

    async def _request(self, rng):
        action, world = rng.choice(actions.OF_TASKS), self.worlds[0]
        with (
            anyio.move_on_after(actions.a_timeout(rng)) as scope,
            self._judging(action, world),
            lifeguard.deadline(actions.a_timeout(rng) or None),
        ):
            await action(rng, world)
        self.counts["cancelled tasks"] += scope.cancelled_caught

    # The end

    def end(self, ending):
        actions.Views.are_allowed = False
        _until(lambda: not actions.Views.alive, "a view is stuck")
        gc.collect()
        if ending == "exit":  # with everyone still at work
            return
        self.stop()
        world = self.worlds[0]
        _check_the_whole_budget_is_there(world.cache)
        if ending == "close":
            for each in world.closeables():
                each.close()
        else:
            report = lifeguard.shutdown(timeout=STUCK)
            if report.abandoned or report.errors:
                fail(f"the shutdown abandoned {report.abandoned}, with errors {report.errors}")
        _until(lambda: not (owed or lifeguard.audit.snapshot().handles), f"left after the {ending}")

    def after_the_exit(self):
        self.stop()
        if owed:
            fail(f"never freed: {sorted(owed.values())}")
        print(json.dumps(self.counts))


def _check_the_whole_budget_is_there(cache):
    def fits():
        with (
            contextlib.suppress(PlannedError, lifeguard.DeadlineError),
            contextlib.ExitStack() as s,
        ):
            for key in 0, 1, 3:
                s.enter_context(cache.lease(key, timeout=0.5))
            return True

    _until(fits, "the cache has lost room")


def _until(condition, complaint):
    end = time.monotonic() + STUCK / 3
    while not condition():
        if time.monotonic() > end:
            fail(f"{complaint}:\n{lifeguard.audit.snapshot().tree()}", with_threads=True)
        gc.collect()
        time.sleep(0.005)


class _Log(logging.Handler):
    """Nothing is to be logged, but for what the soak does on purpose."""

    def emit(self, record):
        error = record.exc_info and record.exc_info[1]
        is_latecomer = record.getMessage().startswith("leaked")  # its owner was destroyed first
        if not (is_latecomer or isinstance(error, PlannedError | KeyboardInterrupt)):
            fail(f"logged: {self.format(record)}")


def _on_unraisable(report):
    if not isinstance(report.exc_value, KeyboardInterrupt):
        fail("".join(traceback.format_exception(report.exc_value)))


def play(seconds, seed, *flaws):
    """Returns a function to call once the exit is over."""
    memory.flaws.update(flaws)
    faulthandler.enable()
    warnings.simplefilter("ignore", ResourceWarning)
    warnings.simplefilter("ignore", DeprecationWarning)  # of a fork with threads
    logging.getLogger("lifeguard").addHandler(_Log())
    sys.unraisablehook = _on_unraisable
    lifeguard.set_exit_timeout(STUCK)
    for backend in "asyncio", "trio":  # so that no thread is importing when another forks
        anyio.run(anyio.sleep, 0, backend=backend)
    gc.collect()
    gc.freeze()

    this = Round(seed)
    gc.set_threshold(this.rng.choice([10, 100, 700]))
    sys.setswitchinterval(this.rng.choice([1e-5, 1e-4, 1e-3]))
    ending = ENDINGS[seed % len(ENDINGS)]
    this.counts[f"ended by {ending}"] += 1
    this.start()
    this.act_on_the_main_thread(seconds)
    this.end(ending)
    return this.after_the_exit
