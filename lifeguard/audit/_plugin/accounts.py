"""The account of a fixture."""

from __future__ import annotations

import inspect
from pathlib import PurePath
from types import CodeType, NoneType
from typing import Any

import pytest

from .._allow import Allow
from .._recorder import Account
from .._stack import Author, Stack, author

_IMMUTABLE = (NoneType, str, bytes, int, float, PurePath, property, classmethod)


class FixtureAccount(Account):
    def __init__(
        self, allow: Allow, fixture: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> None:
        super().__init__(allow)
        self.name = fixture.argname
        self.scope: str = request.scope
        self.is_wide = self.scope != "function"
        self.is_open = True  # not yet torn down
        self.has_failed = False
        self._function = function = inspect.unwrap(fixture.func)
        self.module = str(getattr(function, "__module__", ""))
        self._fixture, self._collector = fixture, request.node
        self._code: CodeType | None = getattr(function, "__code__", None)

    @property
    def _has_teardown(self) -> bool:
        return (
            inspect.isgeneratorfunction(self._function)
            or inspect.isasyncgenfunction(self._function)
            or "request" in self._fixture.argnames
        )

    @property
    def place(self) -> str:
        """Tells apart fixtures that have the same name."""
        return f"{self._code.co_filename}:{self._code.co_firstlineno}" if self._code else ""

    @property
    def can_grow(self) -> bool:
        """Whether the user's fixture, or a `setUpClass`, gives tests an object to put things in."""
        is_users = self._code is None or author(self._code.co_filename) is Author.USER
        values = [self._value()] if is_users else []
        values += [value for value in self._of_class(public=True) if not callable(value)]
        return any(not issubclass(type(value), _IMMUTABLE) for value in values)

    def is_factory_of(self, stack: Stack) -> bool:
        """Whether a function defined inside the fixture made this, for its teardown to close."""
        nested = [self._code] if self._code and self._has_teardown else []
        for code in nested:
            nested += [each for each in code.co_consts if isinstance(each, CodeType)]
        return any(code is own for code, _, _ in stack for own in nested)

    def roots(self) -> list[object]:
        """Its value, what its teardown can reach, and what a `setUpClass` has stored."""
        return [self._value(), *vars(self._fixture).get("_finalizers", ()), *self._of_class()]

    def _value(self) -> object:
        result = self._fixture.cached_result
        return result and result[0]

    def _of_class(self, *, public: bool = False) -> list[object]:
        classes = self._collector.obj.__mro__ if isinstance(self._collector, pytest.Class) else ()
        return [
            value
            for cls in classes
            for name, value in vars(cls).items()
            if not (public and name.startswith(("_", "pytestmark")))
        ]
