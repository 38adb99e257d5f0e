"""The run and close methods that every kind of session has.

A backend supplies three classes:

- a `Call` (see call.py), which executes and interrupts one run;
- an `Engine`, the value of the session's handle. Make the handle with `destroy_on="off-loop"`;
- a `Session`, that stores a `Reference` to those two as `_reference`.

Other packages subclass sessions, with attributes of any name. So the methods here depend on that
one attribute, and their helpers are functions.

A subclass may override `run`, to prepare its inputs. A queued run and a Slot's lease then call the
override, and *lend* it their lease. Its call of `super().run` branches from that lease, since the
handle itself may have been closed meanwhile, by a swap or a close that lets calls finish.
"""

import contextlib
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, NoReturn, Self

import lifeguard
from lifeguard import Closeable, ClosedError, Handle, Lease

from .call import Call, Feed, Names, Outputs
from .values import copied, copied_feed

_PATIENCE = 1.0  # seconds for which a shrink waits for a thread or a lock

_lent: ContextVar[tuple["Runner", Lease[Any]] | None] = ContextVar("lifeguard.lent", default=None)


class Engine:
    """The value of a session's handle. It must not keep an open session or handle alive."""

    def __init__(
        self, name: str, call_type: Callable[[Names, Feed, Any], Call], executor: Executor | None
    ) -> None:
        self.name = name  # for error messages
        self.call_type = call_type
        self.executor = executor  # if set, only its threads may enter the library
        self.flushes_denormals = False
        self.references: set[weakref.ref[Reference]] = set()
        self.overriders: dict[int, Callable[[], Session | None]] = {}  # by id; see `Session.handle`

    def shrink_arena(self) -> None:
        """Free what past runs left. This thread holds a lease, and other runs may be in flight."""
        raise NotImplementedError

    def shrink(self) -> None:
        """Call `shrink_arena` under a lease on any session that is still open."""
        shrink = type(self).shrink_arena
        for each in self.references.copy():
            if (reference := each()) is not None:
                with contextlib.suppress(ClosedError, lifeguard.CallCancelledError):
                    lifeguard.call(
                        reference.handle, shrink, timeout=_PATIENCE, executor=self.executor
                    )
                    return

    def __leased__(self, lease: Lease[Any]) -> "LeasedSession":
        return LeasedSession(lease, self, self._leased_overrider() if self.overriders else None)

    def _leased_overrider(self) -> "Session":
        """A lease does not say which of the shares it is on, but it counts on that one's handle."""
        alive = [session for each in self.overriders.copy().values() if (session := each())]
        leased = [session for session in alive if session._reference.handle.leases]
        if not leased or any(_differ(leased[0], other) for other in leased[1:]):
            raise TypeError(
                f"cannot tell whose run() this lease on {self.name!r} should call; run the session "
                "itself, or what Slot.current() gives"
            )
        return leased[0]

    def run(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"the value of the handle of {self.name!r} is private; run the session itself, or what "
            "a Slot's lease of it gives"
        )

    arun = submit = run


class Reference:
    """One session's handle on its engine."""

    def __init__(self, handle: Handle[Any], engine: Any) -> None:
        self.engine = engine  # to read what is known about the model, without a lease
        self.handle = handle
        engine.references.add(weakref.ref(self, engine.references.discard))

    def current(self) -> Handle[Any]:
        return self.handle

    def share(self, owner: Any, name: str | None) -> "Reference":
        return Reference(self.handle.share(owner=owner, name=name), self.engine)


class Runner:
    _reference: Any

    def run(
        self,
        output_names: Names,
        input_feed: Feed,
        run_options: Any = None,
        *,
        timeout: float | None = None,
        interruptible: bool = False,
    ) -> Outputs:
        """Run the model on this thread and return its outputs.

        A run that is stopped raises CallCancelledError, or DeadlineError after `timeout` seconds.
        With `interruptible`, a run from the main thread moves to another, so that Ctrl-C stops it.
        """
        call = self._reference.engine.call_type(output_names, input_feed, run_options)
        outputs: Outputs = perform(self, call, timeout, interruptible)
        return outputs

    def submit(
        self,
        output_names: Names,
        input_feed: Feed,
        run_options: Any = None,
        *,
        timeout: float | None = None,
        executor: Executor | None = None,
    ) -> Future[Outputs]:
        """Queue a run, on a copy of the inputs. Time in the queue counts towards `timeout`.

        The future's `cancel()` also stops a run that has begun, though it then returns False.
        """
        queued = _Queued(self, copied(output_names), copied_feed(input_feed), run_options, executor)
        return queued.submit(timeout)

    def arun(
        self,
        output_names: Names,
        input_feed: Feed,
        run_options: Any = None,
        *,
        timeout: float | None = None,
        executor: Executor | None = None,
    ) -> Coroutine[Any, Any, Outputs]:
        """Run the model off the event loop. Cancelling the task stops the run.

        The inputs are copied at once, and not when the coroutine starts.
        """
        queued = _Queued(self, copied(output_names), copied_feed(input_feed), run_options, executor)
        return queued.await_(timeout)


def target_of(runner: Runner) -> Any:
    """What its runs are made on: a handle, or a lease."""
    lent = _lent.get()
    return runner._reference.current() if lent is None or lent[0] is not runner else lent[1]


def perform(
    runner: Runner, call: Call, timeout: float | None = None, interruptible: bool = False
) -> Any:
    """Make a call, and wait for it."""
    reference = runner._reference
    target = reference.current() if _lent.get() is None else target_of(runner)
    executor = reference.engine.executor
    if timeout is None and not interruptible and executor is None:
        take = target.lease if isinstance(target, Handle) else target.branch
        with take(on_cancel=call.cancel) as engine:
            result = call.perform(engine)
    else:
        stopping = call.stopping(timeout, interruptible)
        result = lifeguard.call(
            target, call.perform, interruptible=interruptible, executor=executor, **stopping
        )
    call.finish()
    return result


class _Queued:
    """A run for another thread."""

    def __init__(
        self, runner: Runner, names: Names, feed: Feed, options: Any, executor: Executor | None
    ) -> None:
        if executor is not None and not isinstance(executor, Executor):
            raise TypeError(f"executor must be a concurrent.futures.Executor, not {executor!r}")
        engine = runner._reference.engine
        self._runner, self._arguments = runner, (names, feed, options)
        self._call = engine.call_type(names, feed, options)
        self._overrider = _overrider(runner)
        if self._overrider is None:
            self._executor = executor or engine.executor
        elif isinstance(runner, Session) and isinstance(target_of(runner), Lease):
            raise TypeError(
                f"the run() of {type(runner).__name__} cannot call submit() or arun(), which call "
                "run() in turn; call super().run()"
            )
        else:
            self._executor = executor

    def submit(self, timeout: float | None) -> Future[Outputs]:
        with contextlib.ExitStack() as stack:
            future: Future[Outputs] = self._start(lifeguard.submit, timeout, stack)
            release = stack.pop_all().close
            future.add_done_callback(lambda _: release())
        return future

    async def await_(self, timeout: float | None) -> Outputs:
        with contextlib.ExitStack() as stack:
            outputs: Outputs = await self._start(lifeguard.acall, timeout, stack)
        return outputs

    def _start(
        self, start: Callable[..., Any], timeout: float | None, stack: contextlib.ExitStack
    ) -> Any:
        target, stopping = target_of(self._runner), self._call.stopping(timeout)
        function = self._call.perform
        if self._overrider is not None:
            target = _hand_off(target, stack)
            function = partial(_run_override, self._overrider, target, *self._arguments)
        elif self._runner._reference.engine.executor not in (None, self._executor):
            target = _hand_off(target, stack)
            function = partial(_run_on_own_thread, target, self._call)
        return start(target, function, executor=self._executor, **stopping)


def _hand_off(target: Any, stack: contextlib.ExitStack) -> Lease[Any]:
    take = target.branch if isinstance(target, Lease) else target.lease
    lease: Lease[Any] = take(handoff=True)
    stack.callback(lease.release)
    return lease


def _run_on_own_thread(lease: Lease[Any], call: Call, engine: Engine) -> Any:
    """The caller's executor waits meanwhile, so it still orders and limits the runs."""
    return lifeguard.call(lease, call.perform, cancel=call.cancel, executor=engine.executor)


def _overrider(runner: Runner) -> "Session | None":
    """The session whose own `run` has to be called, if there is one."""
    if isinstance(runner, LeasedSession):
        return runner._overrider
    assert isinstance(runner, Session)
    return None if getattr(runner.run, "__func__", None) is Runner.run else runner


def _run_override(
    session: "Session", lease: Lease[Any], names: Names, feed: Feed, options: Any, engine: Engine
) -> Outputs:
    context = copy_context()
    context.run(_lent.set, (session, lease))
    arguments = [] if options is None else [options]  # an override need not take them
    return context.run(session.run, names, feed, *arguments)


def _differ(one: "Session", other: "Session") -> bool:
    ours, theirs = vars(one), vars(other)
    names = (ours.keys() | theirs.keys()) - {"_reference"}
    return any(ours.get(name) is not theirs.get(name) for name in names)


class _Held:
    """In place of a `Reference`: a lease that is held already."""

    def __init__(self, lease: Lease[Any], engine: Engine) -> None:
        self.lease, self.engine = lease, engine

    def current(self) -> Lease[Any]:
        return self.lease


class LeasedSession(Runner):
    """What a Slot's lease gives: the runs of one version, for as long as that lease is held."""

    def __init__(self, lease: Lease[Any], engine: Engine, overrider: "Session | None") -> None:
        self._reference, self._overrider = _Held(lease, engine), overrider

    def run(
        self,
        output_names: Names,
        input_feed: Feed,
        run_options: Any = None,
        *,
        timeout: float | None = None,
        interruptible: bool = False,
    ) -> Outputs:
        if self._overrider is None:
            return Runner.run(
                self,
                output_names,
                input_feed,
                run_options,
                timeout=timeout,
                interruptible=interruptible,
            )
        lease = self._reference.lease
        run = partial(_run_override, self._overrider, lease, output_names, input_feed, run_options)
        return lifeguard.call(lease, run, timeout=timeout, interruptible=interruptible)


class Session(Runner, Closeable):
    @property
    def handle(self) -> Handle[Any]:
        """The handle that guards the native session."""
        handle: Handle[Any] = self._reference.current()
        # A Slot reads this before each lease, and afterwards knows only the engine.
        overriders, key = self._reference.engine.overriders, id(self)
        if key not in overriders and _overrider(self) is not None:
            overriders[key] = weakref.ref(self, lambda _: overriders.pop(key, None))
        return handle

    def __del__(self) -> None:
        """A version that a Slot has dropped may have calls in a queue, which need its `run`."""
        reference = vars(self).get("_reference")
        if reference is not None and id(self) in reference.engine.overriders:  # noqa: SIM102
            if reference.handle.closed and reference.handle.leases:
                reference.engine.overriders[id(self)] = lambda: self

    def cancel(self) -> None:
        """Stop this session's current and queued runs. The session stays open."""
        self._reference.current().cancel()

    def share(self, *, owner: Any = None, name: str | None = None) -> Self:
        """Return another session over the same loaded model, to be closed on its own."""
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self), _reference=self._reference.share(owner, name))
        return twin

    def __copy__(self) -> Self:
        return self.share()
