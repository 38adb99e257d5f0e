import asyncio
from pathlib import Path

import anyio
import pytest

import lifeguard
from lifeguard._isolation.stand_in import pool_of
from tests.children import run_clean
from tests.isolation.engine import Engine, hold_the_gil
from tests.waiting import LIMIT

LOOPS = pytest.mark.parametrize("backend", ["asyncio", "trio"])


async def until(condition):
    with anyio.fail_after(LIMIT):
        while not condition():
            await anyio.sleep(0.001)


@LOOPS
def test_awaiting_a_method_leaves_the_loop_running(shared, begun, go, backend):
    results = []

    async def collect(awaitable):
        results.append(await awaitable)

    async def read():
        results.append([item async for item in shared.acount(2)])
        results.append([item async for item in shared.count(2)])

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(collect, shared.apause(begun, go))
            await until(begun.exists)
            tasks.start_soon(read)
            await until(lambda: pool_of(shared).line.waiting)
            go.touch()

    anyio.run(main, backend=backend)
    assert results.count([0, 1]) == 2 and "late" in results


@LOOPS
def test_cancelling_the_task_cancels_the_one_in_the_worker(shared, begun, backend):
    async def sleep():
        Path(begun).touch()
        await asyncio.sleep(1000)

    async def call():
        await shared.do(sleep)

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call)
            await until(begun.exists)
            tasks.cancel_scope.cancel()
        with anyio.fail_after(LIMIT / 2):
            return await shared.aecho(1)

    assert anyio.run(main, backend=backend) == 1


def test_methods_that_do_not_say_that_they_give_awaitables_can_be_gathered():
    class Wrapper(Engine):
        def later(self, value):
            return self.aecho(value)

    async def main():
        async with lifeguard.isolate(Wrapper) as wrapper:
            return await asyncio.gather(*map(wrapper.later, range(4)))

    assert asyncio.run(main()) == [0, 1, 2, 3]


def test_a_plain_call_on_the_loop_does_not_deadlock_with_the_loops_own_tasks(shared):
    async def main():
        tasks = [asyncio.create_task(shared.aecho(i)) for i in range(20)]
        await asyncio.sleep(0)
        return shared.echo("plain"), await asyncio.gather(*tasks)

    assert asyncio.run(main()) == ("plain", list(range(20)))


@pytest.mark.parametrize("way", ["acall", "to_thread"])
def test_a_worker_is_killed_if_its_cancelled_task_left_a_thread_running(begun, way):
    class Threaded(Engine):
        async def run(self):
            import time

            def stick(_=None):
                Path(begun).touch()
                time.sleep(1000)

            await (
                lifeguard.acall(self._handle, stick) if way == "acall" else asyncio.to_thread(stick)
            )

    async def main():
        async with lifeguard.isolate(Threaded, grace=0.2) as engine:
            task = asyncio.create_task(engine.run())
            await until(begun.exists)
            task.cancel()
            with pytest.raises(lifeguard.ClosedError, match="had not stopped"):
                await engine.aecho(1)

    asyncio.run(main())


def test_an_awaiting_caller_is_let_go_at_its_deadline():
    async def stick():
        hold_the_gil()

    async def main():
        async with lifeguard.isolate(Engine, grace=0) as engine:
            with pytest.raises(lifeguard.DeadlineError), lifeguard.deadline(0.1):
                await engine.do(stick)

    asyncio.run(main())


def test_under_gevent_a_call_blocks_only_its_greenlet(begun, go):
    pytest.importorskip("gevent")
    code = """
        from gevent import monkey; monkey.patch_all()
        import os, sys, gevent, lifeguard
        from tests.isolation.engine import Engine

        with lifeguard.isolate(Engine, restart=True) as engine:
            call = gevent.spawn(engine.pause, *sys.argv[1:])
            while not os.path.exists(sys.argv[1]):
                gevent.sleep(0.001)
            open(sys.argv[2], "w").close()
            print(call.get(), list(engine.count(2)))
            try:
                engine.do(os._exit, 4)
            except lifeguard.CrashedError as error:
                print("status 4" in str(error), engine.echo(1))
    """
    assert run_clean(code, begun, go) == ["late [0, 1]", "True 1"]
