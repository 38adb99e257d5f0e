"""The worker's side. Its main thread makes the object, and then serves one call at a time.

Each call runs under a deadline with no limit, which another thread cancels when the owner asks. The
owner sets the stop flag and rings, and clears the flag before it sends the next call:

    main       publishes the call's deadline, then reads the flag
    listener   wakes, reads the deadline, then reads the flag

So a stop is never missed, and one that is heard late never hits the next call.
"""

import faulthandler
import os
import signal
import sys
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import suppress
from functools import lru_cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

from .._calls.request import Deadline
from .._core.exit import run_exit, skip_teardown
from .._core.handle import Handle
from .._core.results import check_made
from .._errors import DestroyError
from .._platform.stdlib import in_forked_child
from .._platform.threads import start_dedicated
from .link import NOTHING, Ask, Link, Told, WorkersEnd
from .methods import is_method, kind_of, methods_of
from .system import dump_stack_when_asked
from .values import Packed, capture, pack, pack_result

if TYPE_CHECKING:
    from .loop import Loop

Reply = tuple[int, Packed]

# Not empty while this process is a worker that is importing what its factory refers to.
loading: list[None] = []


def work(numbers: list[list[int]]) -> None:
    log = dump_stack_when_asked(numbers[0])
    faulthandler.enable(log)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the owner's to deal with
    with suppress(AttributeError):  # or a kill would lose what was printed
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    link = WorkersEnd(numbers[1:])
    link.announce(os.getpid())
    in_forked_child(link.close)  # a child that returns from a method must not answer too
    try:
        Worker(link).serve()
    except SystemExit as exit:
        _exit_now(exit, log)


def _exit_now(exit: SystemExit, log: int) -> NoReturn:
    """Raised in the owner, it would end that. And a thread must not hold up the news."""
    with suppress(OSError):
        os.write(log, "".join(traceback.format_exception(exit)).encode(errors="replace"))
    run_exit()
    skip_teardown()
    os._exit(exit.code if isinstance(exit.code, int) else int(exit.code is not None))


class Worker:
    def __init__(self, link: WorkersEnd) -> None:
        self._link = link
        self._object: Any = None
        # So that SIGTERM closes the object, between calls.
        self._handle: Handle[Worker] | None = None
        self._deadline = Deadline(None)  # of the latest call
        self._loop: Loop | None = None

    def serve(self) -> None:
        link = self._link
        start_dedicated(self._listen, "lifeguard")
        while (request := link.receive()) != Ask.CLOSE:
            if request == Ask.LOAD:
                self._reply(self._load)
            elif request == Ask.END:
                self._reply(self._end)
            else:
                self._reply(self._call)
        self._reply(self._close)

    def _listen(self) -> None:
        while True:
            self._link.wait_for_stop()
            deadline = self._deadline
            if self._link.is_asked_to_stop:
                deadline.cancel()

    def _reply(self, perform: Callable[[], Reply]) -> None:
        try:
            self._link.reply(*perform())
        except SystemExit:
            raise
        except BaseException as error:
            self._link.reply(Told.RAISED, pack(capture(error)))

    def _load(self) -> Reply:
        loading.append(None)
        _, factory = self._link.load()
        loading.clear()
        self._object = factory()
        check_made(self._object, "the factory")
        self._handle = Handle(self, Worker._close_object, name=type(self._object).__name__)
        return Told.RETURNED, pack(methods_of(self._object))

    def _close(self) -> Reply:
        try:
            if self._handle is not None:
                self._handle.close()
        except DestroyError as failure:
            raise failure.errors[0] from None
        return Told.RETURNED, NOTHING

    def _close_object(self) -> None:
        obj, self._object, self._deadline = self._object, None, Deadline(None)
        try:
            close = getattr(obj, "close", None)
            if callable(close):
                self._finished(close())
        finally:
            if self._loop is not None:
                self._loop.close()

    def _end(self) -> Reply:
        if self._loop is not None:
            self._loop.wait_for_threads(self._deadline)
        return Told.RETURNED, NOTHING

    def _call(self) -> Reply:
        link = self._link
        request, (name, args, kwargs) = _arguments(link)
        assert self._handle is not None
        with self._handle.lease(), Deadline(None) as self._deadline:
            if link.is_asked_to_stop:
                self._deadline.cancel()
                self._deadline.check()
            if name == "__array__":
                return Told.RETURNED, _result(import_module("numpy").asarray(self._object, *args))
            member = getattr(self._object, name)
            if request == Ask.READ:
                if is_method(member):
                    return Told.METHOD, pack(kind_of(member))
                return Told.RETURNED, _result(member)
            if request == Ask.AWAIT:
                return Told.RETURNED, _result(self._run(partial(member, *args, **kwargs)))
            result = member(*args, **kwargs)
            if name == "__iter__":
                result = (item for item in result)
            if _runs_later(type(result)):  # type: ignore[arg-type]
                return (self._await if isinstance(result, Awaitable) else self._stream)(result)
            return Told.RETURNED, _result(result)

    def _await(self, awaitable: Any) -> Reply:
        self._link.reply(Told.AWAITABLE, NOTHING)
        if self._link.receive() == Ask.RESUME:
            return Told.RETURNED, _result(self._finished(awaitable))
        getattr(awaitable, "close", bool)()  # or Python warns that it was never awaited
        return self._end()

    def _stream(self, generator: Any) -> Reply:
        link = self._link
        prefix = "a" if isinstance(generator, AsyncGenerator) else ""
        link.reply(Told.STREAM, NOTHING)
        try:
            while link.receive() == Ask.RESUME:
                _, (step, args) = _arguments(link)
                resume = partial(getattr(generator, prefix + step), *args)
                try:
                    item = self._run(resume) if prefix else resume()
                except (StopIteration, StopAsyncIteration) as end:
                    return Told.RETURNED, _result(getattr(end, "value", None))
                if step == "close":
                    return Told.RETURNED, NOTHING
                link.reply(Told.YIELDED, _result(item))
        finally:
            if prefix:  # a plain one closes when it is dropped, unless the object has kept it
                self._finished(generator.aclose(), may_stop=False)
        return self._end()

    def _finished(self, result: object, may_stop: bool = True) -> object:
        return self._run(lambda: result, may_stop) if isinstance(result, Awaitable) else result

    def _run(self, function: Callable[[], object], may_stop: bool = True) -> object:
        if self._loop is None:
            from .loop import Loop

            self._loop = Loop()
        return self._loop.run(function, self._deadline if may_stop else Deadline(None))


@lru_cache(256)
def _runs_later(kind: type) -> bool:
    return issubclass(kind, Generator | AsyncGenerator | Awaitable)


def _arguments(link: Link) -> Any:
    try:
        return link.load()
    except Exception as error:
        error.add_note("The arguments could not be unpickled in the worker.")
        raise


def _result(value: object) -> Packed:
    try:
        return pack_result(value)
    except Exception as error:
        raise TypeError(
            f"the result, of type {type(value).__name__}, cannot leave the worker: {error}. Give "
            "the object a method that returns plain data."
        ) from error
