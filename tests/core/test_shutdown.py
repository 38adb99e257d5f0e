from tests.children import run_clean
from tests.core.scripts import script


def test_report_and_life_afterwards():
    code = """
        a, bad = make("a"), lifeguard.Handle(1, lambda _: 1 / 0, name="bad")
        b, share = make("b", needs=[a]), a.share(name="share")
        call_in_thread(b)
        report = lifeguard.shutdown()
        print(report.destroyed, report.abandoned, report.errors, a.closed, lifeguard.exiting())
        new = make("new")
        with new.lease() as value:
            print("using", value)
    """
    assert run_clean(script(code)) == [
        *["call over", "b", "a"],
        "['b', 'bad', 'a'] [] [ZeroDivisionError('division by zero')] True False",
        *["using new", "new"],
    ]


def test_abandoned_handles_go_when_their_call_ends():
    code = """
        need, owner = make("need"), make("owner")
        busy = make("busy", owner=owner, needs=[need])
        child, sibling = make("child", owner=busy), make("sibling", owner=owner)
        stop = call_in_thread(busy, cancellable=False, daemon=False)
        print(lifeguard.shutdown(timeout=0.01).abandoned)
        stop.set()
    """
    assert run_clean(script(code)) == [
        *["sibling", "['child', 'busy', 'owner', 'need']"],
        *["call over", "child", "busy", "owner", "need"],
    ]


def test_caller_does_not_wait_for_its_own_lease():
    code = """
        import asyncio
        async def main():
            with make("b").lease():
                print((await lifeguard.ashutdown(timeout=None)).abandoned)
        with make("a").lease():
            print(lifeguard.shutdown(timeout=None).abandoned)
        asyncio.run(main())
    """
    assert run_clean(script(code)) == ["['a']", "a", "['b']", "b"]


def test_shutdown_from_within_a_destructor():
    code = """
        other = make("other")
        lifeguard.Handle(1, lambda _: print(lifeguard.shutdown().destroyed)).close()
    """
    assert run_clean(script(code)) == ["other", "['other']"]


def test_deadline_bounds_the_drain_and_not_a_destructor():
    code = """
        pool = lifeguard.ThreadPool(1, name="pool")
        slow = lifeguard.Handle(0.1, time.sleep, name="slow", destroy_on=pool)
        print(lifeguard.shutdown(timeout=0).destroyed)
    """
    assert run_clean(script(code)) == ["['slow', 'pool']"]


def test_destructor_behind_a_stuck_call_is_abandoned():
    code = """
        lock, pool = lifeguard.Lock(), lifeguard.ThreadPool(1, name="pool")
        handles = [make("busy", lock=lock), make("locked", lock=lock), make("on", destroy_on=pool)]
        call_in_thread(handles[0], cancellable=False)
        running = threading.Event()
        pool.submit(lambda: (running.set(), time.sleep(60)))
        running.wait()
        print(lifeguard.shutdown(timeout=0.01).abandoned, flush=True)
        os._exit(0)
    """
    assert run_clean(script(code)) == ["['on', 'locked', 'busy', 'pool']"]
