"""The type of a guarded function, for type checkers.

It keeps the original's signature, and also takes a handle on a value wherever the original takes
that value. No type can say "each argument", so that is written out for the first six by position.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import (
    Any,
    Concatenate,
    ParamSpec,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    overload,
)

from .._core.handle import Handle

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
T_co = TypeVar("T_co", covariant=True)
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
F = TypeVar("F")


class _HasHandle(Protocol[T_co]):
    @property
    def handle(self) -> Handle[T_co]: ...


OrHandle: TypeAlias = "A | Handle[A] | _HasHandle[A]"


class Guarded(Protocol[T_co]):
    __name__: str
    restype: Any
    argtypes: Any
    errcheck: Any

    @property
    def __wrapped__(self) -> T_co: ...

    @overload
    def __call__(self: Guarded[Callable[P, R]], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(
        self: Guarded[Callable[Concatenate[A, Q], R]],
        a: OrHandle[A],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> R: ...
    @overload
    def __call__(
        self: Guarded[Callable[Concatenate[A, B, Q], R]],
        a: OrHandle[A],
        b: OrHandle[B],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> R: ...
    @overload
    def __call__(
        self: Guarded[Callable[Concatenate[A, B, C, Q], R]],
        a: OrHandle[A],
        b: OrHandle[B],
        c: OrHandle[C],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> R: ...
    @overload
    def __call__(
        self: Guarded[Callable[Concatenate[A, B, C, D, Q], R]],
        a: OrHandle[A],
        b: OrHandle[B],
        c: OrHandle[C],
        d: OrHandle[D],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> R: ...
    @overload
    def __call__(
        self: Guarded[Callable[Concatenate[A, B, C, D, E, Q], R]],
        a: OrHandle[A],
        b: OrHandle[B],
        c: OrHandle[C],
        d: OrHandle[D],
        e: OrHandle[E],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> R: ...
    @overload
    def __call__(
        self: Guarded[Callable[Concatenate[A, B, C, D, E, F, Q], R]],
        a: OrHandle[A],
        b: OrHandle[B],
        c: OrHandle[C],
        d: OrHandle[D],
        e: OrHandle[E],
        f: OrHandle[F],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> R: ...

    @overload
    def __get__(self, instance: None, owner: type | None = None, /) -> Self: ...
    @overload
    def __get__(
        self: Guarded[Callable[Concatenate[Any, Q], R]],
        instance: object,
        owner: type | None = None,
        /,
    ) -> Guarded[Callable[Q, R]]: ...
