"""The account of a fixture."""

from __future__ import annotations

import inspect
from types import CodeType
from typing import Any

import pytest

from .._allow import Allow
from .._recorder import Account
from .._stack import Author, Stack, author


class FixtureAccount(Account):
    def __init__(
        self, allow: Allow, fixture: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> None:
        super().__init__(allow)
        self.name = fixture.argname
        self.scope: str = request.scope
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
    def is_users(self) -> bool:
        """Rather than pytest's, or an installed plugin's."""
        return self._code is None or author(self._code.co_filename) is Author.USER

    def is_factory_of(self, stack: Stack) -> bool:
        """Whether a function defined inside the fixture made this, for its teardown to close."""
        nested = [self._code] if self._code and self._has_teardown else []
        for code in nested:
            nested += [each for each in code.co_consts if isinstance(each, CodeType)]
        return any(code is own for code, _, _ in stack for own in nested)

    def roots(self) -> list[object]:
        """Its value, what its teardown can reach, and what a `setUpClass` has stored."""
        result = self._fixture.cached_result
        roots = [result and result[0], *vars(self._fixture).get("_finalizers", ())]
        if isinstance(self._collector, pytest.Class):
            roots += [value for cls in self._collector.obj.__mro__ for value in vars(cls).values()]
        return roots
