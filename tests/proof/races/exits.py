"""Races with a shutdown or the exit."""

import io
from contextlib import redirect_stderr, suppress
from functools import partial

import lifeguard
from lifeguard._core.exit import run_exit as exit_hook
from lifeguard._core.process import process

from ..ledger import Resource
from .parts import call, finish, race


@race
def lease_against_shutdown(ledger):
    a = ledger.handle("a")

    def shut_down():
        report = lifeguard.shutdown(timeout=None)
        ledger.require((report.destroyed, report.abandoned) == (["a"], []), f"wrong: {report}")

    yield partial(call, ledger, a), shut_down


def _against_exit(ledger, work, timeout=None):
    """The interpreter may freeze a daemon thread anywhere once the exit hook has returned."""

    def daemon():
        with suppress(SystemExit):
            work()

    def run_exit():
        with redirect_stderr(io.StringIO()) as stderr:
            exit_hook()
        for each in ledger.resources.values():
            each.is_optional |= repr(each.name) in stderr.getvalue()
            ledger.require(each.is_optional or not each.calls, "a call is left")
        ledger.events.append("(exit)")

    lifeguard.set_exit_timeout(timeout)
    yield daemon, run_exit
    ledger.require(ledger.events[-1] == "(exit)", f"{ledger.events[-1]} came after the exit")
    process.start()


@race
def lease_against_exit(ledger):
    a = ledger.handle("a")
    yield from _against_exit(ledger, lambda: finish(a.lease()))


@race
def release_against_the_exit_deadline(ledger):
    a = ledger.handle("a")
    yield from _against_exit(ledger, partial(finish, a.lease(handoff=True)), timeout=1)


@race
def new_handle_against_exit(ledger):
    handles = []

    def make_and_call():
        resource = ledger.resource("a")
        resource.is_optional = True  # leaked, if it comes too late
        handles.append(lifeguard.Handle(resource, Resource.destroy))
        resource.is_optional = False
        finish(handles[0].lease())

    yield from _against_exit(ledger, make_and_call)


@race
def close_against_exit(ledger):
    yield from _against_exit(ledger, ledger.handle("a").close)
