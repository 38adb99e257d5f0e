"""Rules broken on purpose, to show that the checks can fail. Each is broken for good.

Those under "The gate" act on the Python twin only. The rest act over either gate.
"""

import functools
import inspect
import textwrap
from contextlib import suppress

import lifeguard
from lifeguard._binding import pool
from lifeguard._calls.stopper import Stopper
from lifeguard._core import awaitables, close, deadlock, dispatch, sweep, wait
from lifeguard._gate import gate
from lifeguard._gate.terms import GRACEFUL, OWNED, PIN
from lifeguard._gate.twin import graph, leases, objects, records
from lifeguard._platform import lanes, threads, timer
from lifeguard._serving.cache import entry, room, table

from .patching import find, replace
from .watching import compile_source

MUTANTS = {}


def mutant(function):
    MUTANTS[function.__name__] = function
    return function


def _nothing(*args, **kwargs):
    pass


def _edit(function, old, new):
    """Change some text in a function of the twin."""
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1, f"{function.__name__} no longer has {old!r}"
    original, defined = inspect.unwrap(function), {}
    code = compile_source(source.replace(old, new), original.__code__.co_filename)
    exec(code, original.__globals__, defined)
    replace(function, defined[function.__name__])
    return defined[function.__name__]


def _rewrite(function, old, new):
    """Change some text in a function or method above the gate, wherever it is referred to."""
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1, f"{function.__name__} no longer has {old!r}"
    source, defined = f"from __future__ import annotations\n{source.replace(old, new)}", {}
    exec(compile_source(source, function.__code__.co_filename), function.__globals__, defined)
    function.__code__ = defined[function.__name__].__code__


# The gate


@mutant
def no_drain():
    _edit(leases.hold, "node is not None and (", "False and (")


@mutant
def closed_check_before_admit():
    admit = _edit(leases.admit, "if node._state > last:", "if False:")
    replace(admit, lambda lease, *rest: not lease.node.closed and admit(lease, *rest))


@mutant
def dependants_tested_before_claim():
    """Only the order of the two tests is wrong: a pin can turn into an edge between them."""
    claim = _edit(graph._claim, " or node._dependants", "")
    replace(claim, lambda node, lease: not node.has_dependants and claim(node, lease))


@mutant
def leases_tested_before_claim():
    claim = _edit(graph._claim, " or node._count", "")
    replace(claim, lambda node, lease: not node.busy and claim(node, lease))


@mutant
def owner_tested_before_link():
    link = graph._link

    def test_then_link(node, handle, ref, owner, needs, check):
        edges = filter(None, [owner, *needs]) if check is None else check
        closed = next((other for other in edges if other.closed), None)
        return closed or link(node, handle, ref, owner, needs, () if check == () else [])

    replace(link, test_then_link)


@mutant
def cycle_tested_before_relink():
    relink = _edit(graph._relink, "if _depends_on(new, node):", "if False:")

    def test_then_relink(node, old, new, *rest):
        is_cycle = new is not None and graph._depends_on(new, node)
        return graph.CYCLE if is_cycle else relink(node, old, new, *rest)

    replace(relink, test_then_relink)


@mutant
def parent_first():
    _edit(graph._add, "other._dependants[node] = None", "pass")


@mutant
def claim_is_not_sole():
    _edit(graph._claim, "node._state != CLOSED", "node._state not in (CLOSED, DESTROYING)")


@mutant
def no_wake_up():
    replace(leases.wake, _nothing)


@mutant
def lock_always_has_room():
    replace(leases.has_room, lambda lock: True)


@mutant
def replaced_need_goes_at_once():
    _edit(graph.replace, "lease.kept.append(old)", "pass")


@mutant
def callback_does_not_count():
    _edit(leases.hold, "or lease.role == CALLBACK", "and lease.role != CALLBACK")


@mutant
def done_under_a_callback():
    _edit(graph._finish, "ENDING and not node._count", "ENDING")


@mutant
def freeing_after_fork():
    records.Node._inherit = _nothing


@mutant
def collector_acts_during_its_pass():
    objects._Unreleased.__del__ = lambda self: leases.release(self._record)
    replace(find("as_collector"), lambda function, argument: function(argument))


# Above the gate


@mutant
def no_closed_check():
    replace(find("refused"), lambda handle, *_: _pin_or_refuse(handle._node))


def _pin_or_refuse(node):
    if (pin := gate.admit(node, PIN)) is None:
        raise node.refusal()
    return pin


@mutant
def shared_status():
    init = lifeguard.StatusKind.__init__
    lifeguard.StatusKind.__init__ = lambda self, create, *rest: init(
        self, functools.cache(create), *rest
    )


@mutant
def swap_closes_children_at_once():
    mark = gate.mark
    gate.mark = lambda roots, reach: mark(roots, OWNED if reach == GRACEFUL else reach)


@mutant
def on_cancel_left_armed():
    find("disarm").__code__ = _nothing.__code__


@mutant
def cancel_outlasts_its_call():
    Stopper.end = Stopper._on_time = _nothing
    on_cancel_left_armed()


@mutant
def stop_tested_before_cover():
    cover = lifeguard.Deadline._cover

    def test_then_cover(self, lease):
        self.check()
        with suppress(lifeguard.CallCancelledError):
            cover(self, lease)

    lifeguard.Deadline._cover = test_then_cover


@mutant
def plain_finally():
    def always(body, cleanup):
        try:
            return body()
        finally:
            cleanup()

    replace(find("always"), always)


@mutant
def no_hand_over():
    replace(find("hand_over"), _nothing)


# Waiting and parking


@mutant
def sleep_without_a_last_look():
    _rewrite(close.Sweeping.sleeps_on, "bool(obstacle.remains())", "True")


@mutant
def park_without_a_last_look():
    _rewrite(sweep.Sweep._park, "obstacle.remains() or", "True or")


@mutant
def destructor_inside_a_callback():
    _rewrite(sweep.wake_aside, "not isinstance(waiter, Resume)", "True")


@mutant
def errand_trusted_to_be_open():
    _rewrite(dispatch.send, "        if errand.is_open:", "        if True:")


@mutant
def search_before_listing():
    """A wait looks for the others, and only then lets them see it."""
    begin, search = deadlock.Sleep.begin, deadlock.find_victim

    def search_then_list(sleep):
        is_alone = not deadlock._sleeps
        begin(sleep)
        return None if is_alone else search(sleep)

    deadlock.Sleep.begin = _nothing
    replace(search, search_then_list)


@mutant
def whoever_finds_a_cycle_fails():
    _rewrite(wait.Wait._enter_sleep, "victim is self", "victim is not None")


@mutant
def victim_chosen_by_the_clock():
    _rewrite(deadlock.find_victim, "(wait.rank(), wait.serial)", "wait.rank()")


@mutant
def cycle_believed_at_first_sight():
    _rewrite(deadlock.find_victim, "    if cycle:", "    if False:")


# Threads and alarms


@mutant
def thread_leaves_without_a_last_look():
    _rewrite(threads.ThreadCache._serve, "is_wanted or self._tasks", "is_wanted")


@mutant
def refused_task_may_run():
    _rewrite(threads.ThreadCache.start, "after all\n        return True", "\n        return False")


@mutant
def lane_left_without_a_last_look():
    _rewrite(lanes.Lane._drain, "not (self._tasks and take_one(self._vacancies))", "True")


@mutant
def timer_leaves_without_a_last_look():
    _rewrite(timer.Timer._serve, "not (self._fresh and take_one(self._vacancy))", "True")


@mutant
def timer_dozes_unannounced():
    _rewrite(timer.Timer._watch_until_empty, "self._next_look = inf", "pass")


@mutant
def alarm_in_neither_table():
    entry = "self._entries[alarm] = entry = [when, next(self._serials), alarm]"
    taken = "self._fresh.pop(alarm, None)"
    _rewrite(
        timer.Timer._take_in,
        f"{entry}\n        if {taken} is None",
        f"taken = {taken}\n        {entry}\n        if taken is None",
    )


# The pool and the awaitables


@mutant
def cancelled_tested_before_start():
    _rewrite(pool._Task._run, "not self.set_running_or_notify_cancel()", "self.done()")


@mutant
def task_woken_before_its_outcome():
    flag, wake = "self._is_reported = True", "self.wake()"
    _rewrite(awaitables._Aside.report, f"{flag}\n    {wake}", f"{wake}\n    {flag}")


@mutant
def outcome_left_to_a_task_that_has_gone():
    _rewrite(awaitables._Aside.run, "not self._is_listening", "False")


# The cache


@mutant
def room_given_before_it_is_free():
    _rewrite(room.Plan._find_room, "if entry.size <= self._free:", "if True:")


@mutant
def release_wakes_no_load():
    _rewrite(entry.Entry._end_lease, "self._notify(self)", "pass")


@mutant
def entry_closes_under_its_lease():
    _rewrite(entry.Entry._fill, "make_version(self.contents)", "pass")


@mutant
def miss_sleeps_through_close():
    table.Table.wake_all = _nothing


@mutant
def reload_keeps_the_old_version():
    _rewrite(table.Table._loaded, '"ready", entry, None', '"ready", old or entry, None')
