import asyncio
import gc
import weakref

from lifeguard.audit import no_leaks
from tests.audit.watch.blocks import leaks_of, told


async def poll():
    await asyncio.sleep(1000)


def test_only_a_pending_task_is_a_leak(later):
    async def main():
        await asyncio.create_task(asyncio.sleep(0))
        loop.create_task(poll()).cancel()
        return [asyncio.create_task(poll())]

    runner = asyncio.Runner()
    later(runner.close)
    loop = runner.get_loop()
    with leaks_of("tasks") as leaks:
        runner.run(main())
    assert told(leaks) == [("poll", "return [asyncio.create_task(poll())]")]


def test_a_task_that_is_collected_while_pending_is_a_leak():
    with leaks_of("tasks") as leaks:
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda loop, context: None)
        task = weakref.ref(loop.create_task(poll()))
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()
        gc.collect()
        assert task() is None
    assert told(leaks) == [("poll", "task = weakref.ref(loop.create_task(poll()))")]


def test_a_task_that_is_ending_is_waited_for(patient):
    async def main():
        async with no_leaks(watch=["tasks"]):
            task = asyncio.create_task(asyncio.sleep(0.01))
        assert task.done()

    asyncio.run(main())
