"""Functions that lease their handle arguments."""

from collections.abc import Callable
from functools import partial
from inspect import unwrap
from typing import ParamSpec, TypeVar

from .._core.arguments import runs_later, wrong_type
from .._core.guards import guard
from .signature import Guarded

P = ParamSpec("P")
R = TypeVar("R")


def guarded(function: Callable[P, R]) -> Guarded[Callable[P, R]]:
    """Wrap a function so that each handle argument is leased, and replaced by its value."""
    if not callable(function):
        raise wrong_type("function", "callable", function)
    if runs_later(unwrap(function.func if isinstance(function, partial) else function)):
        raise TypeError(
            "guarded() cannot wrap a generator or an async function, whose body would run after "
            "the leases had ended; use `with handle.lease()` inside it"
        )
    wrapper: Guarded[Callable[P, R]] = guard(function, None)
    return wrapper
