"""A hook or destructor that raises, even SystemExit, loses no other hook, timer or destructor."""

import contextlib
import threading
from functools import partial

import pytest

import lifeguard
from lifeguard import Handle, Scope
from lifeguard._platform.timer import timer
from tests.waiting import LIMIT, in_thread, until

ERRORS = pytest.mark.parametrize("error", [ValueError, SystemExit, KeyboardInterrupt])


def throw(error, *_):
    raise error


def raising(error):
    """An Exception from a hook is logged, and anything else reaches the caller afterwards."""
    return contextlib.nullcontext() if issubclass(error, Exception) else pytest.raises(error)


@ERRORS
@pytest.mark.parametrize("way", ["close", "cancel", "deadline"])
def test_the_hooks_before_and_after_a_failing_one_run(way, error, gone):
    ran = []
    with Scope() as scope, lifeguard.deadline(None) as deadline:
        hooks = [partial(ran.append, 1), partial(throw, error), partial(ran.append, 2)]
        handles = [gone("each", owner=scope) for _ in range(3)]
        leases = [handle.lease(on_cancel=hook) for handle in handles for hook in hooks]
        stop = {
            "close": scope.close,
            "cancel": partial(scope.cancel, owned=True),
            "deadline": deadline.cancel,
        }
        with raising(error):
            stop[way]()
        assert sorted(ran) == [1, 1, 1, 2, 2, 2]
        for lease in leases:
            lease.release()
    assert len(gone) == 3


@ERRORS
def test_a_deadline_that_expires_runs_every_hook_and_so_does_the_next(error):
    with Handle(1, None) as handle:
        for _ in range(2):
            ran = []
            hooks = [partial(ran.append, 1), partial(throw, error), partial(ran.append, 2)]
            with lifeguard.deadline(None) as deadline, contextlib.ExitStack() as leases:
                for hook in hooks:
                    leases.enter_context(handle.lease(on_cancel=hook))
                timer.watch(deadline, 0)  # as if its time were up, now that the leases are in
                until(lambda ran=ran: len(ran) == 2)


@ERRORS
@pytest.mark.parametrize("hook_of", ["the resource", "the call"])
def test_a_cancel_that_fails_is_repeated(hook_of, error, gone):
    attempts, began, stop = [], threading.Event(), threading.Event()

    def cancel(_):
        attempts.append(None)
        if len(attempts) <= 3:
            raise error
        stop.set()

    def work(_):
        began.set()
        return stop.wait(LIMIT)

    handle = gone("handle", cancel=cancel if hook_of == "the resource" else None)
    call = in_thread(lifeguard.call, handle, work, cancel=cancel if hook_of == "the call" else None)
    assert began.wait(LIMIT)
    with contextlib.suppress(error):
        handle.close()
    assert call.result()
    until(lambda: gone == ["handle"])


@ERRORS
@pytest.mark.parametrize("where", ["here", "on a pool", "by the last lease"])
def test_the_destructors_before_and_after_a_failing_one_run(where, error, gone):
    with lifeguard.ThreadPool(1) as pool:
        scope = Scope()
        options = {"owner": scope, "destroy_on": pool if where == "on a pool" else None}
        oldest = gone("oldest", **options)
        Handle(1, partial(throw, error), **options)
        gone("newest", **options)
        if where == "by the last lease":
            lease = oldest.lease()
            scope.close()
            with raising(error):
                lease.release()
        else:
            with pytest.raises(lifeguard.DestroyError if error is ValueError else error):
                scope.close()
        until(lambda: scope.destroyed)
        assert gone == ["newest", "oldest"]
        assert pool.submit(int).result(LIMIT) == 0
