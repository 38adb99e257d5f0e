import signal

import pytest

import lifeguard
from tests.children import run
from tests.core.scripts import DESTROYS_IN_A_LOOP, ENDS, script
from tests.platforms import killed_by

BODY = """
    {before}
    a = make("a")
    call_in_thread(a, daemon=False)
    try:
        with a.lease():
            signal.raise_signal(signal.{name})
            time.sleep(60)
    finally:
        print("unwound")
"""
ORDERLY = ["unwound", "call over", "a"]


def outcome(before, name="SIGTERM"):
    result = run(script(BODY.format(before=before, name=name)))
    assert result.stderr == ""
    return result.returncode, result.stdout.splitlines()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_unwinds_shuts_down_and_dies_by_the_signal(name):
    install = f"lifeguard.close_on_signals(signal.{name}); " * 2
    assert outcome(install, name) == (killed_by(getattr(signal, name)), ORDERLY)


def test_control_a_signal_that_is_not_handled_skips_every_destructor():
    assert outcome("signal.signal(2, signal.SIG_DFL)", "SIGINT") == (killed_by(2), [])


@pytest.mark.parametrize(("action", "status"), [("None", 143), ("sys.exit(7)", 7)])
def test_earlier_handler_is_called_last(action, status):
    install = f"signal.signal(15, lambda n, _: (print(n), {action})); lifeguard.close_on_signals()"
    assert outcome(install) == (status, [*ORDERLY, "15"])


@pytest.mark.parametrize("is_after", [False, True], ids=["in it", "just after it"])
def test_signal_in_a_dropped_handles_destructor_is_not_lost(is_after):
    code = f"""
        from lifeguard._core import collector
        lifeguard.close_on_signals()
        a = make("a")
        if {is_after}:
            collector.set_errno = lambda _: signal.raise_signal(signal.SIGTERM)
        lifeguard.Handle(signal.SIGTERM, id if {is_after} else signal.raise_signal, warn=False)
        while True:
            time.sleep(0.01)
    """
    result = run(script(code))
    assert (result.returncode, result.stdout, result.stderr) == (killed_by(15), "a\n", "")


IGNORERS = {
    "weak reference": "weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)",
    "callback from C": "ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(signal.SIGTERM))()",
    "dropped generator": "next(signals_as_it_ends())",
}


@pytest.mark.parametrize("has_backstop", [True, False])
@pytest.mark.parametrize("ignorer", IGNORERS)
def test_the_main_thread_is_unwound_though_python_ignored_the_first_attempt(ignorer, has_backstop):
    code = f"""
        import ctypes, weakref
        from lifeguard._core import handlers, signals

        def signals_as_it_ends():
            try:
                yield
            finally:
                signal.raise_signal(signal.SIGTERM)

        if not {has_backstop}:
            handlers.backstop = signals.backstop = None
        lifeguard.close_on_signals()
        a = make("a")
        try:
            {IGNORERS[ignorer]}
            for _ in range(1000):
                time.sleep(0.01)
        except SystemExit:
            print("unwound")
            raise
    """
    result = run(script(code))
    assert (result.returncode, result.stdout) == (killed_by(15), "unwound\na\n")
    assert "Exception ignored" in result.stderr


@pytest.mark.parametrize("end", ENDS)
def test_a_running_destructor_is_finished_and_the_unwinding_begins_before_the_next(end):
    code = "\n    lifeguard.close_on_signals()" + DESTROYS_IN_A_LOOP.format(end=ENDS[end])
    result = run(script(code))
    assert (result.returncode, result.stdout, result.stderr) == (killed_by(15), "saved\na\n", "")


def test_a_destructor_that_outlasts_the_exit_timeout_is_cut_short():
    code = """
        lifeguard.close_on_signals()
        lifeguard.set_exit_timeout(0.1)
        def hang(_):
            signal.raise_signal(signal.SIGTERM)
            while True:
                time.sleep(0.01)
        a = make("a")
        try:
            lifeguard.Handle(1, hang, owner=a).close()
        finally:
            print("unwound", file=sys.stderr)
    """
    result = run(script(code))
    assert (result.returncode, result.stdout, result.stderr) == (killed_by(15), "a\n", "unwound\n")


AGAIN = """
        from lifeguard._platform.timer import threads, timer
        def with_a_signal_first(*args):
            del {0}.{1}
            signal.raise_signal(signal.SIGTERM)
        {0}.{1} = with_a_signal_first
"""


@pytest.mark.parametrize(
    "second_signal",
    ["", AGAIN.format("timer", "watch"), AGAIN.format("threads", "start")],
    ids=["one signal", "another before the alarm is set", "another before its thread starts"],
)
def test_unwinding_that_waits_for_a_call_is_helped_along(second_signal):
    code = f"""{second_signal}
        lifeguard.close_on_signals()
        lifeguard.set_exit_timeout(0.2)
        call_in_thread(a := make("a"))
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            while not a.destroyed:
                time.sleep(0.01)
    """
    result = run(script(code))
    assert (result.returncode, result.stdout, result.stderr) == (
        killed_by(15),
        "call over\na\n",
        "",
    )


def test_signal_while_joining_threads():
    code = """
        lifeguard.close_on_signals()
        call_in_thread(a := make("a"), daemon=False)
        def kill():
            while not threading._SHUTTING_DOWN:
                time.sleep(0.001)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        threading.Thread(target=kill).start()
    """
    result = run(script(code))
    assert (result.returncode, result.stdout, result.stderr) == (
        killed_by(15),
        "call over\na\n",
        "",
    )


@pytest.mark.parametrize(("bad", "error"), [("TERM", TypeError), (9, ValueError)])  # SIGKILL
def test_bad_signal_installs_nothing(bad, error):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(error):
        lifeguard.close_on_signals(signal.SIGTERM, bad)
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize("library", ["asyncio", "trio", "gevent"])
def test_a_task_or_greenlet_that_holds_a_lease_is_unwound(library):
    pytest.importorskip(library)
    code = f"""
        import {library} as library
        lifeguard.close_on_signals()
        a, send = make("a"), threading.Timer(0.1, send_signal, [signal.SIGTERM]).start
        async def task():
            async with a.alease():
                send(), await library.sleep(60)
        def greenlet():
            with a.lease():
                send(), library.sleep(60)
        start = dict(asyncio=lambda: library.run(task()), trio=lambda: library.run(task))
        start.get({library!r}, lambda: library.spawn(greenlet).join())()
    """
    result = run("from tests.platforms import send_signal" + script(code))
    assert (result.returncode, result.stdout, result.stderr) == (killed_by(15), "a\n", "")
