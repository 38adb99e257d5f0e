"""The asyncio loop on which a worker awaits what its object returns. It runs only during a call."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any

from .._calls.request import Deadline
from .._core.leases import holder_of
from .._core.wait import Wait
from .._gate import Lease


class Loop:
    def __init__(self) -> None:
        self._runner = asyncio.Runner()
        self._loop = self._runner.get_loop()
        self._renew_executor()

    def run(self, function: Callable[[], object], deadline: Deadline) -> object:
        """Await `function()`. The task is cancelled if the deadline is."""

        async def call() -> object:
            deadline.check()
            result = function()
            return await result if isinstance(result, Awaitable) else result

        task = self._loop.create_task(call(), context=copy_context())
        cancel = partial(self._loop.call_soon_threadsafe, task.cancel)
        deadline._subscribe(cancel)
        try:
            return self._loop.run_until_complete(task)
        finally:
            deadline._unsubscribe(cancel)

    def wait_for_threads(self, deadline: Deadline) -> None:
        """A task that is cancelled leaves its native call running, so the call has not stopped."""
        _Released([each() for each in deadline._covered.copy()]).block()
        self._executor.shutdown()
        self._renew_executor()

    def _renew_executor(self) -> None:
        self._executor = ThreadPoolExecutor(thread_name_prefix="asyncio")
        self._loop.set_default_executor(self._executor)

    def close(self) -> None:
        self._runner.close()


class _Released(Wait):
    """A wait for some leases to end, and for those that deadlines among them cover."""

    def __init__(self, covered: list[Any]) -> None:
        super().__init__()
        self._leases = []
        for each in covered:
            if isinstance(each, Deadline):
                covered += [getattr(each, "_lease", None), *(ref() for ref in each._covered.copy())]
            elif isinstance(each, Lease):
                self._leases.append(each)

    def is_over(self) -> bool:
        while self._leases:
            self.watch(self._leases[-1])
            if holder_of(self._leases[-1]) is not None:
                return False
            self._leases.pop()
        return True
