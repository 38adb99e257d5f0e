"""What `isolate` returns."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import Context
from functools import lru_cache, partial
from types import MethodType
from typing import Any, NoReturn, cast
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
from .methods import Kind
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

    def _lifeguard_target(self) -> Lease[Any] | Handle[Any]:
        """A `call` on what `__leased__` gave is part of that lease too."""
        lease = getattr(self._lifeguard_lease, "__self__", None)
        return lease if isinstance(lease, Lease) else self.handle

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_lifeguard_")):  # Python and libraries probe for these
            raise AttributeError(f"a stand-in has no attribute {name!r}")
        return _call(self, Ask.READ, name, (), {})

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(
            f"cannot set {name!r} on a stand-in; set it in the factory, or through a method"
        )

    def __repr__(self) -> str:
        handle = self._lifeguard_handle()
        state = "closed" if handle is None or handle.closed else "open"
        return f"<StandIn {self._lifeguard_pool.name!r} {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a stand-in cannot be copied, pickled or sent to a worker. Call isolate() in each "
            "process; and give call() a function, such as `lambda it: it.method()`"
        )


def pool_of(stand_in: StandIn) -> Pool:
    return stand_in._lifeguard_pool


@lru_cache(64)
def _class_with(methods: tuple[tuple[str, Kind], ...]) -> type[StandIn]:
    """Python looks for special methods on the class, and finds the others faster there."""
    members = {name: _method(name, kind) for name, kind in methods if name not in _OURS}
    return type("StandIn", (StandIn,), {**members, "__slots__": ()})


_OURS = frozenset(dir(StandIn))


# Calls


def _method(name: str, kind: Kind) -> Callable[..., Any]:
    def plain(self: StandIn, /, *args: Any, **kwargs: Any) -> Any:
        pool = self._lifeguard_pool
        if name in pool.gave_awaitables and on_event_loop() and not pool.line.has_free_worker():
            return _acall(self, name, args, kwargs)  # a task on this very loop may have the worker
        return _call(self, Ask.CALL, name, args, kwargs)

    async def awaited(self: StandIn, /, *args: Any, **kwargs: Any) -> Any:
        return await _acall(self, name, args, kwargs)

    def stream(self: StandIn, /, *args: Any, **kwargs: Any) -> Stream:
        call = Call(self._lifeguard_pool, name)
        return or_else(partial(_open_stream, self, call, (name, args, kwargs)), call.stop)

    method: Any = {"plain": plain, "async": awaited, "stream": stream}[kind]
    method.__name__ = method.__qualname__ = name
    return cast(Callable[..., Any], method)


def _call(stand_in: StandIn, request: int, name: str, args: object, kwargs: object) -> Any:
    pool = stand_in._lifeguard_pool
    call = Call(pool, name, request == Ask.READ)
    try:
        call.admit(stand_in._lifeguard_lease)
        told, value = call.step(request, call.pack((name, args, kwargs)))
        if told == Told.RETURNED:
            return value
        if told == Told.METHOD:
            return MethodType(_method(name, value), stand_in)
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
    cls = _class_with(tuple(pool.methods.items()))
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
