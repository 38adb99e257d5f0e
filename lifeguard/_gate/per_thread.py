"""Attributes of a `threading.local` that are made on first use.

`__init__` will not do: the collector can interrupt it, and would then see a half-made object.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerThread(Generic[T]):
    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, local: object, owner: type | None = None) -> T:
        made: T = vars(local).setdefault(self._name, self._make())
        return made
