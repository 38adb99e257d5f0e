import json
import sys

import pytest

from tests.children import UNPOISONED, run, run_clean

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no interval timer")

SOAK = "from tests.isolation import soak; soak.main(2000)"  # poison would slow so many starts


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_two_thousand_kills_lose_no_answer_repeat_no_call_and_leave_nothing():
    [line] = run_clean(SOAK, timeout=900, env=UNPOISONED)
    seen = json.loads(line)
    assert seen["kills"] >= 2000 and seen["answers"] >= 1000
    assert seen.keys() >= {
        *(f"fate: {fate}" for fate in ("receive", "run", "answer", "stream", "stuck")),
        *("shot: starting", "shot: serving", "crash: start", "crash: close"),
        *("CrashedError", "DeadlineError", "CallCancelledError", "KeyboardInterrupt"),
    }


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_control_the_soak_notices_a_call_that_is_sent_again():
    fault = (
        "from lifeguard._isolation.link import OwnersEnd as end; end.was_received = lambda _: 0\n"
    )
    result = run(fault + SOAK, timeout=900, env=UNPOISONED)
    assert "ran twice" in result.stderr


def test_ctrl_c_at_any_instant_costs_neither_the_worker_nor_a_later_answer():
    lines = run_clean("""
        import random, signal, sys, lifeguard
        from tests.isolation.engine import Engine

        def interrupt(*_):
            if armed:
                armed.clear()
                raise KeyboardInterrupt

        def call_until_interrupted():  # 3.13 and 3.14 would jump back from outside a `try`
            while armed:
                assert engine.echo(interrupts) == interrupts
                assert list(engine.count(1)) == [0]

        sys.unraisablehook = id  # it may land in a finalizer
        signal.signal(signal.SIGALRM, interrupt)
        armed, interrupts, choice = [], 0, random.Random(0)
        with lifeguard.isolate(Engine, grace=30) as engine:
            while interrupts < 500:
                try:
                    first = choice.uniform(5e-6, 2e-4)
                    armed.append(signal.setitimer(signal.ITIMER_REAL, first, 1e-3))
                    call_until_interrupted()
                except KeyboardInterrupt:
                    interrupts += 1
                assert engine.echo("next") == "next"
            signal.setitimer(signal.ITIMER_REAL, 0)
            print(engine.handle.leases)
    """)
    assert lines == ["0"]
