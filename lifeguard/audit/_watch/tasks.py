"""asyncio tasks that were left pending, or were collected while they were.

A task is only referred to weakly, so that it is collected when it would be without the audit.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import births
from .births import Birth
from .kind import Census, Thing
from .options import Options

_PRUNE_AT = 1024


@dataclass(eq=False)
class Task:
    reference: Callable[[], Any]
    birth: Birth
    name: str

    def is_pending(self) -> bool:
        """One that has been cancelled needs only a turn of its loop, which may have stopped."""
        task = self.reference()
        return task is not None and not (task.done() or task.cancelling())


_tasks: dict[int, Task] = {}  # by id
_destroyed: dict[Task, None] = {}  # apart, since their ids are used again
_prune_at = _PRUNE_AT


class Tasks(Census[Task]):
    name = "tasks"

    def __init__(self, options: Options) -> None:
        _install()
        super().__init__(options)

    def present(self) -> set[Task]:
        _prune()
        return {*_tasks.values(), *_destroyed}

    def describe(self, key: Task, since: int) -> Thing | None:
        return Thing(key, key.name, key.birth, "still pending", id(key.reference()))

    def hubs(self) -> tuple[type, ...]:
        """A loop holds every task that waits for it, but closes none on their maker's behalf."""
        asyncio = sys.modules.get("asyncio")
        return () if asyncio is None else (asyncio.AbstractEventLoop,)


def _prune() -> None:
    global _prune_at
    for key, task in list(_tasks.items()):
        if not task.is_pending() and _tasks.get(key) is task:
            _tasks.pop(key, None)
    for task in list(_destroyed):
        if task.birth.origin.settled:
            _destroyed.pop(task, None)
    _prune_at = max(_PRUNE_AT, 2 * len(_tasks))


@functools.cache
def _install() -> None:
    for module, loop in ("asyncio.base_events", "BaseEventLoop"), ("uvloop", "Loop"):
        births.wrap(module, f"{loop}.create_task", _around_create_task)
        births.wrap(module, f"{loop}.call_exception_handler", _around_exception_handler)


def _around_create_task(create_task: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        task = create_task(*args, **kwargs)
        if births.recording and hasattr(task, "cancelling"):
            name = getattr(task.get_coro(), "__qualname__", "coroutine")
            _tasks[id(task)] = Task(weakref.ref(task), births.note(), name)
            if len(_tasks) > _prune_at:
                _prune()
        return task

    return wrapper


def _around_exception_handler(handle: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(loop: Any, context: dict[str, Any], tasks: dict[int, Task] = _tasks) -> Any:
        """A task's finalizer calls it, perhaps after this module's globals have been cleared."""
        __tracebackhide__ = True
        if tasks and context.get("message") == "Task was destroyed but it is pending!":
            task = tasks.pop(id(context.get("task")), None)
            if task is not None and _destroyed is not None:
                _destroyed[task] = None
        return handle(loop, context)

    return wrapper
