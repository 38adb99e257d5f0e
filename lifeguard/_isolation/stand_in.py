"""What `isolate` returns."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import Context
from functools import cache, partial
from typing import Any, NoReturn
from weakref import ref

from .._core.closeable import Closeable
from .._core.context import request_in_force
from .._core.handle import Handle
from .._core.mortal import Mortal
from .._errors import ClosedError
from .._gate import Lease
from .._platform.interrupts import or_else
from .._platform.loops import on_event_loop
from .call import Call, TakeLease
from .keeper import Settings
from .link import NOTHING, Ask, Told
from .methods import SPECIAL, Kind
from .pool import Elsewhere, Pool
from .stream import Stream
from .values import Packed, frozen, pack_code
from .worker import loading

_ELSEWHERE = Elsewhere()


class StandIn(Closeable):
    """Forwards methods and attribute reads to an object in a worker, each under a lease."""

    # Long names, as each hides an attribute of the object's.
    __slots__ = ("__weakref__", "_lifeguard_handle", "_lifeguard_lease", "_lifeguard_pool")
    _lifeguard_pool: Pool
    _lifeguard_lease: TakeLease
    _lifeguard_handle: Callable[[], Handle[Any] | None]

    def __init__(self, pool: Pool, take_lease: TakeLease, handle: Callable[[], Any]) -> None:
        object.__setattr__(self, "_lifeguard_pool", pool)
        object.__setattr__(self, "_lifeguard_lease", take_lease)
        object.__setattr__(self, "_lifeguard_handle", handle)

    @property
    def handle(self) -> Handle[Any]:
        handle = self._lifeguard_handle()
        if handle is None:
            raise ClosedError(f"{self._lifeguard_pool.name!r} is closed")
        return handle

    def __leased__(self, lease: Lease[Any]) -> StandIn:
        """Its calls are part of this lease, and so go on after a graceful close has begun."""
        return type(self)(self._lifeguard_pool, lease.branch, self._lifeguard_handle)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_lifeguard_")):  # Python and libraries probe for these
            raise AttributeError(f"a stand-in has no attribute {name!r}")
        kind = self._lifeguard_pool.methods.get(name)
        if kind is None:
            return _call(self, Ask.READ, name, (), {})
        return _Method(self, name, kind)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(
            f"cannot set {name!r} on a stand-in; set it in the factory, or through a method"
        )

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._lifeguard_pool.methods]

    def __repr__(self) -> str:
        handle = self._lifeguard_handle()
        state = "closed" if handle is None or handle.closed else "open"
        return f"<StandIn {self._lifeguard_pool.name!r} {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stand-in cannot be copied or pickled; call isolate() in each process")


def pool_of(stand_in: StandIn) -> Pool:
    return stand_in._lifeguard_pool


@cache
def _with_special_methods(names: tuple[str, ...]) -> type[StandIn]:
    """Python looks for these on the class."""

    def forward(name: str) -> Callable[..., Any]:
        return lambda self, /, *args, **kwargs: _Method(self, name, pool_of(self).methods[name])(
            *args, **kwargs
        )

    return type("StandIn", (StandIn,), {"__slots__": (), **{name: forward(name) for name in names}})


# Calls


class _Method:
    __slots__ = ("__name__", "_kind", "_stand_in")

    def __init__(self, stand_in: StandIn, name: str, kind: Kind) -> None:
        self._stand_in, self.__name__, self._kind = stand_in, name, kind

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        stand_in, name, kind = self._stand_in, self.__name__, self._kind
        pool = stand_in._lifeguard_pool
        if name in pool.gave_awaitables and on_event_loop() and not pool.line.has_free_worker():
            kind = "async"  # the worker may be waiting for a task on this very loop
        if kind == "plain":
            return _call(stand_in, Ask.CALL, name, args, kwargs)
        if kind == "async":
            return _acall(stand_in, name, args, kwargs)
        call = Call(pool, name)
        return or_else(partial(_open_stream, stand_in, call, (name, args, kwargs)), call.stop)

    def __repr__(self) -> str:
        return f"<method {self.__name__} of {self._stand_in!r}>"


def _call(stand_in: StandIn, request: int, name: str, args: object, kwargs: object) -> Any:
    pool = stand_in._lifeguard_pool
    call = Call(pool, name, request == Ask.READ)
    try:
        call.admit(stand_in._lifeguard_lease)
        told, value = call.step(request, call.pack((name, args, kwargs)))
        if told == Told.RETURNED:
            return value
        if told == Told.METHOD:
            return _Method(stand_in, name, value)
        if told == Told.STREAM:
            return Stream(call, None)
        pool.gave_awaitables.add(name)
        return _finish_awaitable(Stream(call, None), call)
    except BaseException:
        call.stop()
        raise


async def _acall(stand_in: StandIn, name: str, args: object, kwargs: object) -> Any:
    call = Call(stand_in._lifeguard_pool, name)
    try:
        call.admit(stand_in._lifeguard_lease)
        return (await call.astep(Ask.AWAIT, call.pack((name, args, kwargs))))[1]
    except BaseException:
        call.stop()
        raise


async def _finish_awaitable(_stopped_when_dropped: Stream, call: Call) -> Any:
    try:
        with call.cover_step():
            return (await call.astep(Ask.RESUME, NOTHING))[1]
    finally:
        call.stop()


def _open_stream(stand_in: StandIn, call: Call, message: object) -> Stream:
    call.admit(stand_in._lifeguard_lease)
    return Stream(call, call.pack(message))


# Opening


def open_stand_in(
    factory: Callable[[], object], settings: Settings, name: str | None, owner: Handle[Any] | None
) -> StandIn:
    if loading:
        raise RuntimeError(
            "isolate() was called by a module that a worker imported to find its factory, and so "
            "would start workers without end. Call it from a function, such as the program's "
            "start-up hook, or define the factory and its classes in another module."
        )
    if owner is not None and owner.closed:
        raise owner._refusal("cannot isolate: ")
    if (request := request_in_force()) is not None:
        request.check()
    pool = Pool(_pack_factory(factory), settings)
    made: list[Mortal[Any]] = []

    def close() -> None:
        for handle in made:
            handle._close_quietly()

    return or_else(partial(_start, pool, name, owner, made), close)


def _start(
    pool: Pool, name: str | None, owner: Handle[Any] | None, made: list[Mortal[Any]]
) -> StandIn:
    # The handle's value is a stand-in too, which must not keep the handle alive.
    weak: list[ref[Handle[Any]]] = []
    value = StandIn(pool, partial(_lease_apart, pool), lambda: weak[0]())
    options: dict[str, Any] = {"cancel": _stop_calls, "destroy_on": _ELSEWHERE}
    with nullcontext() if owner is None else owner._hold():
        made.append(Mortal(value, _shut_down, name=name, owner=owner, **options))
    [handle] = made
    weak.append(ref(handle))
    pool.name, pool.close_handle = handle.name, handle._closer()
    lease = handle.lease(on_cancel=pool.changed)
    with lease:
        pool.start(lambda: lease.cancelled)
    cls = _with_special_methods(tuple(each for each in SPECIAL if each in pool.methods))
    object.__setattr__(value, "__class__", cls)
    return cls(pool, handle.lease, weak[0])


def _pack_factory(factory: object) -> Packed:
    try:
        return frozen(pack_code(factory))
    except Exception as error:
        raise TypeError(
            f"the factory cannot be sent to a worker: {error}. It has to make its resources "
            "itself, and not refer to any that are open here."
        ) from error


def _lease_apart(pool: Pool, on_cancel: Callable[[], object]) -> Lease[Any]:
    """For a caller that already has a lease, on the handle or a share, which it did not give us.

    It needs another only to hear of its deadline. A close reaches it through `_stop_calls`.
    """
    return Context().run(Handle, pool, None, name=pool.name, warn=False).lease(on_cancel=on_cancel)


def _stop_calls(value: StandIn) -> None:
    pool_of(value).stop_calls()


def _shut_down(value: StandIn) -> None:
    pool_of(value).shut_down()
