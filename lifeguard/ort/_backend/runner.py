"""The run and close methods that every kind of session has.

A backend supplies three classes:

- a `Call` (see call.py), which executes and interrupts one run;
- an `Engine`, the value of the session's handle, with `call_type` set to that class. Make the
  handle with `destroy_on="off-loop"`;
- a `Session`, with `_call_type` set to the same class, that stores the handle as `_handle`.

A backend whose calls may run only on its own threads sets `Engine.executor` and
`Session._executor`. Every run then goes there, whatever `executor=` says.
"""

from concurrent.futures import Executor, Future
from typing import Any, ClassVar, NoReturn, Self

import lifeguard
from lifeguard import Closeable, Handle, Lease

from .call import Call, Feed, Names, Outputs, unstoppable


class Runner:
    _call_type: type[Call]
    _executor: Executor | None = None

    def _target(self) -> Handle[Any] | Lease[Any]:
        """What runs are made on."""
        raise NotImplementedError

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
        call = self._call_type(output_names, input_feed, run_options)
        if interruptible and run_options is not None:
            raise unstoppable("interruptible")
        target = self._target()
        if timeout is None and not interruptible and self._executor is None:
            lease = target.branch if isinstance(target, Lease) else target.lease
            with lease(on_cancel=call.cancel) as engine:
                return call.perform(engine)  # type: ignore[no-any-return]
        outputs: Outputs = lifeguard.call(
            target,
            call.perform,
            interruptible=interruptible,
            executor=self._executor,
            **call.stopping(timeout),
        )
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
        """Queue a run. Time in the queue counts towards `timeout`.

        The future's `cancel()` also stops a run that has begun, though it then returns False.
        """
        call = self._queued_call(output_names, input_feed, run_options)
        return lifeguard.submit(
            self._target(),
            call.perform,
            executor=self._choose(executor),
            **call.stopping(timeout),
        )

    async def arun(
        self,
        output_names: Names,
        input_feed: Feed,
        run_options: Any = None,
        *,
        timeout: float | None = None,
        executor: Executor | None = None,
    ) -> Outputs:
        """Run the model off the event loop. Cancelling the task stops the run."""
        call = self._queued_call(output_names, input_feed, run_options)
        outputs: Outputs = await lifeguard.acall(
            self._target(),
            call.perform,
            executor=self._choose(executor),
            **call.stopping(timeout),
        )
        return outputs

    def _queued_call(self, output_names: Names, input_feed: Feed, run_options: Any) -> Call:
        # The caller is free to refill these containers for its next run.
        if isinstance(output_names, list):
            output_names = output_names.copy()
        if isinstance(input_feed, dict):
            input_feed = dict(input_feed)
        return self._call_type(output_names, input_feed, run_options)

    def _choose(self, executor: Executor | None) -> Executor | None:
        if executor is not None and not isinstance(executor, Executor):
            raise TypeError(f"executor must be a concurrent.futures.Executor, not {executor!r}")
        return executor if self._executor is None else self._executor


class Engine:
    """The value of a session's handle. It must not refer to the session or the handle."""

    call_type: ClassVar[type[Call]]
    executor: Executor | None = None
    name: str  # for error messages

    def __leased__(self, lease: Lease[Any]) -> "LeasedSession":
        return LeasedSession(lease, self)

    def run(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"the value of the handle of {self.name!r} is private; run the session itself, or what "
            "a Slot's lease of it gives"
        )

    arun = submit = run


class LeasedSession(Runner):
    """What a Slot's lease gives: the runs of one version, for as long as that lease is held."""

    def __init__(self, lease: Lease[Any], engine: Engine) -> None:
        self._held = lease
        self._call_type = engine.call_type
        self._executor = engine.executor

    def _target(self) -> Lease[Any]:
        return self._held


class Session(Runner, Closeable):
    _handle: Handle[Any]

    @property
    def handle(self) -> Handle[Any]:
        """The handle that guards the native session."""
        return self._handle

    def _target(self) -> Handle[Any]:
        return self._handle

    def cancel(self) -> None:
        """Stop this session's current and queued runs. The session stays open."""
        self.handle.cancel()

    def share(self, *, owner: Any = None, name: str | None = None) -> Self:
        """Return another session over the same loaded model, to be closed on its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _handle=self.handle.share(owner=owner, name=name))
        return twin

    def __copy__(self) -> Self:
        return self.share()
