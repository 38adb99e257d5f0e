"""Plays the cases on one kind, in a child process, and prints what was seen in each.

A call stays in flight until the scene lets it go, which is once the close has done all that it can
and has gone to sleep. So what the call was told by then is no matter of timing.
"""

import asyncio
import gc
import json
import threading
import warnings
from concurrent import futures

import lifeguard
from lifeguard._core import deadlock
from lifeguard._core.accepted import Finishing
from lifeguard._core.close import Sweeping
from tests.closing import table
from tests.waiting import LIMIT, in_thread, until


class Call:
    def __init__(self, is_held=True):
        self.is_stopped = self.has_begun = False
        self.paused, self.go = threading.Event(), threading.Event()
        self.executor = HeldExecutor(self)
        if not is_held:
            self.go.set()

    def begin(self):
        self.has_begun = True

    def pause(self):
        self.paused.set()
        assert self.go.wait(LIMIT)

    def stop(self):
        self.is_stopped = True

    def outcome(self, future):
        try:
            future.result(LIMIT)
        except (lifeguard.CallCancelledError, futures.CancelledError):
            return "stopped"
        except (lifeguard.ClosedError, SystemExit):  # which is how the exit tells a daemon thread
            return "stopped" if self.is_stopped or self.paused.is_set() else "refused"
        except Exception as error:
            return repr(error)
        return "stopped" if self.is_stopped else "finished"


class HeldExecutor(futures.Executor):
    """Its work stays queued until the call is let go."""

    def __init__(self, call):
        self._go = call.go

    def submit(self, function, /, *args):
        return in_thread(lambda: self._go.wait(LIMIT) and function(*args))


class Scene:
    def __init__(self, kind, case):
        self.case, self.seen = case, {}
        self._destroyed, self._on_the_loop, self._early = [], [], []
        self._owner = lifeguard.Scope() if case.way == "owner" else None
        self._kind = kind(self._owner, self._note_destructor)
        self._call, self._work = Call(), Call()
        if case.state != "idle":
            self._in_flight = in_thread(self._kind.call, self._call)
            assert self._call.paused.wait(LIMIT)
        if case.state == "queued":
            self._queued = self._kind.queue(self._work)
        if case.way == "exit" and not case.cancel:
            self._kind.subject.close(cancel=False, wait=False)

    def _note_destructor(self, name):
        self._destroyed.append(name)
        if asyncio._get_running_loop() is not None:
            self._on_the_loop.append(name)

    def play(self):
        """The whole of a case, unless its way is the exit."""
        if self.case.way == "drop":
            del self._kind.subject
            gc.collect()
            self.let_calls_end()
            until(self._is_collected)
        else:
            closer = in_thread(self._close)
            until(lambda: closer.done() or is_asleep(Sweeping))
            self.let_calls_end()
            closer.result(LIMIT)
        self.look_back()

    def _is_collected(self):
        gc.collect()
        return len(self._destroyed) >= len(self._kind.destructors)

    def _close(self):
        if self.case.way == "aclose":
            asyncio.run(self._aclose())
        else:
            (self._owner or self._kind.subject).close(cancel=self.case.cancel)
            self.note_return()

    async def _aclose(self):
        await self._kind.subject.aclose(cancel=self.case.cancel)
        self.note_return()

    def note_return(self):
        self.seen["destructors when the close returned"] = sorted(self._destroyed)

    def let_calls_end(self):
        if self.case.state == "idle":
            return
        if self.case.way != "drop":
            self.seen["a new call meanwhile"] = self._new_call()
        self._early = self._destroyed[:]
        self._call.go.set()
        self.seen["the call in flight"] = self._call.outcome(self._in_flight)
        if self.case.state == "queued":
            early = self._destroyed[:]
            self._work.go.set()
            outcome = self._work.outcome(self._queued)
            self.seen["the queued work"] = outcome if self._work.has_begun else "never began"
            if self._work.has_begun:
                self._early = early
            del self._queued
        del self._in_flight

    def look_back(self):
        if self.case.way != "drop":
            self.seen["a new call afterwards"] = self._new_call()
        self.seen["destructors before the last call ended"] = self._early
        self.seen["destructors in the end"] = sorted(self._destroyed)
        self.seen["destructors on the event loop"] = self._on_the_loop

    def _new_call(self):
        call, future = Call(is_held=False), futures.Future()
        try:
            future.set_result(self._kind.call(call))
        except BaseException as error:
            future.set_exception(error)
        return call.outcome(future)


def is_asleep(*waits):
    return any(isinstance(sleep.wait, waits) for sleep in deadlock._sleeps.copy().values())


def play(kind, ways):
    """Returns a function to call once the exit is over."""
    warnings.simplefilter("ignore", ResourceWarning)
    lifeguard.set_exit_timeout(LIMIT)
    cases = [case for case in table.cases() if case.way in ways]
    played = []
    for case in cases:
        if case.way != "exit":
            played.append(Scene(kind, case))
            played[-1].play()
            gc.freeze()  # the next scene's collections have only its own objects to look at
    exits = [Scene(kind, case) for case in cases if case.way == "exit"]

    def direct_the_exit():
        """It first waits for the graceful closes, and then cancels what is left."""
        for cancels, waits in [(False, (Finishing, Sweeping)), (True, Sweeping)]:
            scenes = [scene for scene in exits if table.cancels(scene.case, kind) == cancels]
            if scenes:
                until(lambda waits=waits: has_exited.is_set() or is_asleep(waits))
            for scene in scenes:
                scene.let_calls_end()

    def report():
        for scene in exits:
            scene.note_return()
        has_exited.set()
        director.result(LIMIT)
        for scene in exits:
            scene.look_back()
        print(json.dumps({str(scene.case): scene.seen for scene in played + exits}))

    has_exited = threading.Event()
    director = in_thread(direct_the_exit)
    return report
