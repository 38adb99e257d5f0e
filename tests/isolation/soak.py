"""Kills workers at random moments: `python -m tests.isolation.soak KILLS [SEED]`. For POSIX.

Threads, tasks and the main thread make calls and read streams, under deadlines, cancels and Ctrl-C.
Some calls have their worker kill itself at a chosen stage, and a thread kills others whenever it
likes, even as they start. Each stand-in is closed with all that going on. This prints what it saw,
as JSON, and fails if a call gets another's answer, an error with no name, or runs twice.
"""

import asyncio
import faulthandler
import gc
import itertools
import json
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

import lifeguard
from lifeguard._isolation import keeper, pool
from tests.isolation.victim import DiesWhenLoaded, Victim
from tests.waiting import LIMIT, in_thread, until

NAMED = lifeguard.CrashedError, lifeguard.CallCancelledError, lifeguard.ClosedError
FATES = ["receive", "run", "answer", "stream", "stuck"]
KILLS_PER_STAND_IN = 25


class Soak:
    def __init__(self, ledger, seed):
        self.ledger, self.random = ledger, random.Random(seed)
        self.serials = itertools.count()
        self.answered, self.seen, self.kills = [], [], []
        self.is_interruptible = False
        self.now = threading.Event()  # has the killer strike while calls are being answered
        self.start_takes = 0.1  # seconds

    def count_kills(self):
        bury = keeper.Keeper._bury

        def counting(each):
            death = bury(each)
            if "killed" in death.how:
                self.kills.append(death.how)
            return death

        keeper.Keeper._bury = counting

    def plan(self):
        """A call's serial, what it must answer, its arguments and its time limit."""
        serial, choice = next(self.serials), self.random
        payload = serial.to_bytes(8, "big") * choice.choice([1, 1, 1, 20_000])
        fate = choice.choice(FATES) if choice.random() < 0.1 else None
        seconds = choice.choice([None, None, choice.random() / 100, choice.random()])
        if fate is not None:
            self.seen.append(f"fate: {fate}")
        sent = DiesWhenLoaded() if fate == "receive" else payload
        return (serial, payload), (serial, sent, fate), 0.2 if fate == "stuck" else seconds

    def check(self, got, expected):
        assert got == expected, f"call {expected[0]} got the answer of {got[0]}"
        self.answered.append(expected[0])
        if self.random.random() < 0.05:
            self.now.set()

    def call(self, victim):
        expected, arguments, seconds = self.plan()
        with lifeguard.deadline(seconds):
            if arguments[2] != "stream" and expected[0] % 4:
                return self.check(victim.run(*arguments), expected)
            count = 0
            for count, got in enumerate(victim.stream(*arguments), 1):
                self.check(got, expected)
                if count == 1 and expected[0] % 3 == 0:
                    return  # which drops the stream
            assert count == 2, "a stream was cut short in silence"

    async def acall(self, victim):
        expected, arguments, seconds = self.plan()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                async for got in victim.stream(*arguments):
                    self.check(got, expected)

    def keep_calling(self, victim):
        while not victim.closed:
            try:
                self.call(victim)
            except NAMED as error:
                self.seen.append(type(error).__name__)

    async def keep_awaiting(self, victim):
        while not victim.closed:
            with suppress(*NAMED):
                await self.acall(victim)

    def interrupt(self, *_):
        if self.is_interruptible:
            self.is_interruptible = False
            raise KeyboardInterrupt

    def call_under_ctrl_c(self, victim):
        try:
            try:
                self.is_interruptible = True
                signal.setitimer(signal.ITIMER_REAL, 1e-5 * 2 ** (10 * self.random.random()))
                self.call(victim)
            finally:
                self.is_interruptible = False
        except (KeyboardInterrupt, *NAMED) as error:
            self.seen.append(type(error).__name__)

    def keep_killing(self, is_over):
        """It keeps pace with the machine, so that many of the workers get to serve."""
        while not is_over.is_set():
            self.now.wait(3 * self.random.random() * self.start_takes)
            self.now.clear()
            keepers = [each for alive in list(pool._pools) for each in alive._running.copy()]
            for chosen in self.random.sample(keepers, bool(keepers)):
                self.shoot(chosen)
                while self.random.random() < 0.7:  # and its successors, early in their start
                    time.sleep(self.random.random() * self.start_takes / 8)
                    self.shoot(chosen)

    def shoot(self, chosen):
        """The worker, or its warden if there is no worker to be found yet."""
        with suppress(AttributeError, psutil.Error):
            is_starting = chosen.user.get(None) is chosen
            warden = psutil.Process(chosen._process._warden)
            target = psutil.Process(chosen.link.pid or warden.pid)
            if warden.ppid() == os.getpid() and (target == warden or target.ppid() == warden.pid):
                target.kill()
                self.seen.append("shot: starting" if is_starting else "shot: serving")

    def use_one_stand_in(self):
        began = time.monotonic()
        try:
            victim = lifeguard.isolate(
                partial(Victim, self.ledger), workers=2, restart=True, grace=0.02
            )
        except lifeguard.CrashedError:
            self.start_takes *= 1.02
            return self.seen.append("crash: start")
        self.start_takes = time.monotonic() - began
        enough = len(self.kills) + self.random.randrange(2 * KILLS_PER_STAND_IN)
        callers = [in_thread(self.keep_calling, victim) for _ in range(2)]
        callers.append(in_thread(asyncio.run, self.keep_awaiting(victim)))
        while len(self.kills) < enough and not any(caller.done() for caller in callers):
            self.call_under_ctrl_c(victim)
            if self.random.random() < 0.02:
                victim.handle.cancel()
            time.sleep(0.002)
        self.close(victim)
        for caller in callers:
            caller.result(LIMIT)

    def close(self, victim):
        try:
            victim.close(timeout=LIMIT)
        except lifeguard.DestroyError as error:
            assert [type(each) for each in error.errors] == [lifeguard.CrashedError]
            self.seen.append("crash: close")

    def check_ledger(self):
        runs = Counter(map(int, Path(self.ledger).read_bytes().split()))
        twice = [serial for serial, count in runs.items() if count > 1]
        assert not twice, f"call {twice[0]} ran twice"
        assert runs.keys() >= set(self.answered)

    def run(self, kills):
        # Later closes mostly find their workers dead or starting.
        self.close(lifeguard.isolate(partial(Victim, self.ledger)))
        is_over = threading.Event()
        killer = in_thread(self.keep_killing, is_over)
        while len(self.kills) < kills:
            faulthandler.dump_traceback_later(4 * LIMIT, exit=True)  # a hang
            self.use_one_stand_in()
            self.check_ledger()
        faulthandler.cancel_dump_traceback_later()
        is_over.set()
        killer.result(LIMIT)


def holdings():
    gc.collect()
    me = psutil.Process()
    shared = sys.platform == "linux" and Path("/proc/self/maps").read_text().count("memfd:")
    return len(me.children(recursive=True)), me.num_fds(), me.num_threads(), shared


def main(kills, seed=0):
    logging.getLogger("lifeguard").setLevel(logging.CRITICAL)  # restarts do keep failing
    unraisable = []  # Ctrl-C may land in a finalizer
    sys.unraisablehook = lambda failure: unraisable.append(failure.exc_type)
    keeper._LONGEST_PAUSE = 0.005
    with tempfile.NamedTemporaryFile() as ledger:
        before, soak = holdings(), Soak(ledger.name, seed)
        soak.count_kills()
        signal.signal(signal.SIGALRM, soak.interrupt)
        soak.run(kills)
        with suppress(AssertionError):
            until(lambda: holdings() == before)
        assert holdings() == before, f"processes, fds, threads, maps: {holdings()}, not {before}"
        soak.check_ledger()
    assert set(unraisable) <= {KeyboardInterrupt}, unraisable
    print(
        json.dumps({"kills": len(soak.kills), "answers": len(soak.answered), **Counter(soak.seen)})
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
