import asyncio
import gc
import inspect
import os
import pickle
import threading
import time
import warnings
import weakref

import pytest

import lifeguard
from lifeguard import Handle, Scope, ThreadPool
from lifeguard.audit import LeakError, _verdict, no_leaks
from tests import children
from tests.audit.leaks import finds, free, handle, source, summary
from tests.waiting import LIMIT, in_thread


def test_closed_detached_and_earlier_handles_are_no_leaks(keep):
    earlier = keep(handle("earlier"))
    keep(earlier.lease())
    with no_leaks():
        with handle("closed") as closed, closed.lease(), earlier.lease():
            child = handle("child", owner=closed)
        handle("detached").detach()
    assert child.destroyed


def test_a_handle_that_is_still_referenced_is_a_leak(keep):
    owner = keep(handle("owner"))
    with finds("open db") as caught:
        db = keep(Handle(1, free, name="db", owner=owner))
    [leak] = caught.value.leaks
    assert leak.owner == "owner"
    assert source(leak.where) == 'db = keep(Handle(1, free, name="db", owner=owner))'
    assert leak.where.module == __name__
    assert not db.closed


def test_the_error_is_an_assertion_and_pickles():
    with finds("dropped db") as caught:
        handle("db")
    assert isinstance(caught.value, AssertionError)
    assert isinstance(caught.value, lifeguard.LifeguardError)
    assert pickle.loads(pickle.dumps(caught.value)).leaks == caught.value.leaks


def test_a_handle_in_a_garbage_cycle_counts_as_dropped():
    with finds("dropped db"):
        cycle = [handle("db"), handle("quiet", warn=False)]
        cycle.append(cycle)
        gc.collect()  # now only a full collection finds it
        del cycle


def test_a_drop_that_would_not_warn_is_no_leak():
    with no_leaks():
        handle("quiet", warn=False)
        Handle(1, None)
        Scope()


def test_a_quiet_handle_that_is_kept_is_a_leak(keep):
    with finds("open quiet"):
        keep(handle("quiet", warn=False))


def test_a_reported_leak_does_not_warn_later():
    with finds("open db"):
        db = handle("db")
    del db  # warnings are errors


@pytest.mark.lifeguard(allow=["db"])
def test_an_allowed_drop_warns_as_usual():
    with warnings.catch_warnings(record=True, action="default") as caught, no_leaks(allow=["db"]):
        handle("db")
    assert [warning.category for warning in caught] == [ResourceWarning]


def test_a_drop_still_warns_a_test_that_waits_for_the_warning():
    with finds("dropped db"), pytest.warns(ResourceWarning):
        handle("db")


def test_a_lease_on_an_earlier_handle_is_a_leak(keep):
    db = keep(handle("db"))
    with finds("lease db") as caught:
        keep(db.lease())
    [leak] = caught.value.leaks
    assert source(leak.where) == "keep(db.lease())"
    assert leak.held_by == (f"thread {threading.current_thread().name!r}",)


def test_a_closed_handle_is_listed_with_what_holds_it(keep):
    with finds("closed db", "lease db", "open copy", "open user") as caught:
        db = handle("db")
        keep(db.share(name="copy"))
        keep(handle("user", needs=[db]))
        keep(db.lease())
        db.close()
    assert caught.value.leaks[0].held_by == (
        f"a lease of thread {threading.current_thread().name!r}",
        "its share 'copy'",
        "its dependant 'user'",
    )
    assert str(caught.value).startswith("3 leaks:\n- closed but not destroyed: 'db', held by a")


def test_a_closed_handle_that_an_allowed_one_holds_is_no_leak(keep):
    with no_leaks(allow=["cache"]), handle("db") as db:
        keep(db.share(name="cache"))
    assert not db.destroyed


def test_leaks_are_grouped_by_line_under_their_owner(keep):
    with pytest.raises(LeakError) as caught, no_leaks():
        db = keep(Handle(1, free, name="db"))
        for number in range(6):
            keep(Handle(1, free, name=f"q{number}", owner=db))
        keep(Handle(1, free, name="other"))
    lines = str(caught.value).splitlines()
    assert [line for line in lines if line.lstrip().startswith("-")] == [
        "- open: 'db'",
        "    - open (6): 'q0', 'q1', 'q2', 'q3' and 2 more",
        "- open: 'other'",
    ]
    assert lines[0] == "8 leaks:"
    assert lines[2].endswith('db = keep(Handle(1, free, name="db"))')


def test_the_users_line_is_outside_installed_packages(keep):
    package = {"__name__": "vendor.engine", "Handle": Handle}
    code = "def load(): return Handle(1, id, name='model')"
    exec(compile(code, os.path.normpath("/env/site-packages/vendor/engine.py"), "exec"), package)
    with finds("open model", allow=["vend", "tests.other"]) as caught:
        keep(package["load"]())
    assert source(caught.value.leaks[0].where) == 'keep(package["load"]())'
    assert "through vendor.engine:1 in load" in str(caught.value)
    for pattern in ["vendor", "vendor.engine", "vend*", __name__]:
        with no_leaks(allow=[pattern]):
            keep(package["load"]())


def test_allow_matches_names(keep):
    with finds("open other", allow=["cache*", "model[0]"]):
        keep(handle("cache-1"))
        keep(handle("model[0]"))
        keep(handle("other"))


def test_allow_covers_what_the_handle_owns_and_depends_on(keep):
    with finds("open sibling", allow=["cache"]):
        library, runtime = keep(handle("library")), keep(handle("runtime"))
        cache = keep(handle("cache", owner=runtime, needs=[library]))
        keep(handle("part", owner=cache))
        keep(handle("sibling", owner=runtime))
    with finds("open cursor", allow=["cache"]):
        keep(handle("cursor", owner=cache))


def test_a_handle_left_to_the_exit_is_exempt_with_its_needs(keep):
    with no_leaks():
        keep(handle("env", needs=[keep(handle("library"))], at_exit="leak"))


@pytest.mark.parametrize("allow", ["cache*", [1], None])
def test_a_bad_allow_is_refused(allow):
    with pytest.raises(TypeError, match="allow"):
        no_leaks(allow=allow)


def test_a_block_that_raises_keeps_its_own_error(keep):
    with pytest.raises(KeyError), no_leaks():
        keep(handle("db"))
        raise KeyError


def test_an_inner_block_reports_its_own_leaks_once(keep):
    with finds("open outer", "open cache"):
        keep(handle("outer"))
        with finds("open inner", allow=["cache"]):
            keep(handle("inner"))
            keep(handle("cache"))


def test_one_object_audits_one_block_at_a_time():
    audit = no_leaks()
    with audit, pytest.raises(RuntimeError, match="in use"), audit:
        pass
    with pytest.raises(LeakError), audit:
        handle("db")


def test_it_decorates_a_function_even_a_recursive_one():
    @no_leaks(allow=["cache"])
    def work(depth, close):
        """Documented."""
        db = handle("db")
        if close:
            db.close()
        return work(depth - 1, close) + 1 if depth else 0

    assert work(3, close=True) == 3
    assert work.__doc__ == "Documented."
    with pytest.raises(LeakError, match="dropped unclosed: 'db'"):
        work(0, close=False)


def test_it_decorates_a_coroutine_function():
    @no_leaks()
    async def work(close):
        await asyncio.sleep(0)
        db = handle("db")
        if close:
            await db.aclose()
        return 7

    assert inspect.iscoroutinefunction(work)
    assert asyncio.run(work(True)) == 7
    with pytest.raises(LeakError):
        asyncio.run(work(False))


def test_it_refuses_what_it_could_not_audit():
    def generator():
        yield

    for target in (generator, Scope, 1):
        with pytest.raises(TypeError, match="decorate"):
            no_leaks()(target)


def test_blocks_on_two_threads_do_not_answer_for_each_other(keep):
    both = threading.Barrier(2, timeout=LIMIT)

    @no_leaks()
    def work(leak):
        both.wait()
        if leak:
            keep(handle("db"))
        both.wait()

    guilty, innocent = in_thread(work, True), in_thread(work, False)
    assert summary(guilty.exception(LIMIT).leaks) == ["open db"]
    assert innocent.result(LIMIT) is None


def test_a_task_answers_for_the_tasks_it_starts_and_for_no_others(keep):
    async def leak(name):
        keep(handle(name))

    @no_leaks()
    async def audited():
        await asyncio.create_task(leak("own"))

    async def main():
        return await asyncio.gather(audited(), leak("stranger's"), return_exceptions=True)

    error, _ = asyncio.run(main())
    assert summary(error.leaks) == ["open own"]


def test_a_block_answers_for_a_thread_without_one(keep, impatient):
    with finds("open db"):
        keep(in_thread(handle, "db").result(LIMIT))


def test_work_that_two_blocks_may_have_started_is_judged_by_the_last(keep, impatient):
    entered, made = threading.Event(), threading.Event()

    @no_leaks()
    def bystander():
        entered.set()
        made.wait(LIMIT)

    other = in_thread(bystander)
    entered.wait(LIMIT)
    with finds("open db"):
        keep(in_thread(handle, "db").result(LIMIT))
        made.set()
        assert other.result(LIMIT) is None


def test_a_call_that_is_ending_on_another_thread_is_waited_for(keep, patient):
    pool = keep(ThreadPool(1, name="pool"))
    with no_leaks():
        task = pool.submit(time.sleep, 0.05)
    assert task.result(LIMIT) is None


def test_a_call_that_goes_on_is_a_leak(keep, impatient):
    pool, finish = keep(ThreadPool(1, name="pool")), threading.Event()
    with finds("lease pool", "lease pool") as caught:
        pool.submit(finish.wait, LIMIT)
        pool.submit(int)
    finish.set()
    assert caught.value.leaks[1].held_by == ("queued work",)


def test_an_async_block_lets_the_loop_run_while_it_waits(keep, patient):
    db = keep(handle("db"))

    async def call():
        with db.lease():
            await asyncio.sleep(0.02)

    async def main():
        async with no_leaks():
            task = asyncio.create_task(call())
            await asyncio.sleep(0)
            assert db.leases == 1
        assert task.done()

    asyncio.run(main())


def test_a_clean_block_collects_no_garbage():
    before = gc.get_stats()
    with no_leaks():
        handle("db").close()
    assert gc.get_stats() == before


def test_an_audit_keeps_no_local_alive(keep):
    def make():
        local = threading.Event()
        return keep(handle("db")), weakref.ref(local)

    with finds("open db"):
        _, local = make()
        assert local() is None


@pytest.mark.lifeguard(allow=["*"])
def test_a_long_audit_does_not_hoard_closed_handles():
    with finds("dropped first"):
        handle("first")
        before = len(gc.get_objects())
        for _ in range(6000):
            handle("db").close()
        assert len(gc.get_objects()) - before < 2 * 6000


def test_a_long_chain_of_owners_is_reported(keep):
    with pytest.raises(LeakError) as caught, no_leaks():
        chain = [keep(handle("link"))]
        for _ in range(3000):
            chain.append(handle("link", owner=chain[-1]))
    assert len(caught.value.leaks) == 3001
    assert max(map(len, str(caught.value).splitlines())) < 400


def test_stacks_are_recorded_only_while_an_audit_is_on():
    code = """
    import sys, lifeguard

    def use_after_close(handle):
        handle.close()
        try:
            handle.lease()
        except lifeguard.ClosedError as error:
            print(error)

    def make(name):
        return lifeguard.Handle(1, id, name=name)

    earlier, closed = make("earlier"), make("before")
    use_after_close(closed)
    print("lifeguard.audit" in sys.modules)
    with lifeguard.audit.no_leaks():
        use_after_close(make("during"))
        use_after_close(earlier)
        use_after_close(closed)
    with make("after") as after:
        print(lifeguard.audit.snapshot().handles[0].where)
        use_after_close(after)
    """
    assert children.run_clean(code) == [
        "'before' is closed",
        "False",
        "'during' is closed; it was closed at <string>:6 in use_after_close",
        "'earlier' is closed; it was closed at <string>:6 in use_after_close",
        "'before' is closed",
        "None",
        "'after' is closed",
    ]


def test_a_forked_child_does_not_answer_for_its_parents_handles():
    code = """
    import os, lifeguard

    with lifeguard.audit.no_leaks():
        db = lifeguard.Handle(1, id, after_fork="reuse")
        if child := os.fork():
            db.close()
            print(os.waitpid(child, 0)[1])
    """
    assert children.run_clean(code) == ["0"]


def test_garbage_that_another_task_leaves_during_the_wait_is_collected(monkeypatch):
    monkeypatch.setattr(_verdict, "_MOMENT", 0.02)

    async def finish(cycle):
        cycle.append(cycle)

    async def main():
        async with no_leaks():
            task = asyncio.create_task(finish([handle("quiet", warn=False)]))
        await task

    asyncio.run(main())
