"""Functions that lease their handle arguments."""

from collections.abc import Callable
from functools import partial, update_wrapper
from inspect import unwrap
from typing import Any, TypeVar

from .._gate import Guard, Lease
from .atomic import always
from .handle import Handle, find_handle
from .options import runs_later, wrong_type

R = TypeVar("R")


def guarded(function: Callable[..., R]) -> Callable[..., R]:
    """Wrap a function so that each handle argument is leased, and replaced by its value."""
    if not callable(function):
        raise wrong_type("function", "callable", function)
    if runs_later(unwrap(function.func if isinstance(function, partial) else function)):
        raise TypeError(
            "guarded() cannot wrap a generator or an async function, whose body would run after "
            "the leases had ended; use `with handle.lease()` inside it"
        )
    return guard(function, None)


def guard(function: Callable[..., R], first: Handle[Any] | None) -> Callable[..., R]:
    """Like `guarded`, but leases `first` as well."""
    wrapper = Guard(function, partial(_call, function, first), first)
    # Copied and pickled as a function is: by name.
    vars(wrapper)["__reduce_ex__"] = lambda _: getattr(function, "__qualname__", "<guarded>")
    return update_wrapper(wrapper, function, updated=())


def _lock_order(item: tuple[object, Handle[Any]]) -> int:
    lock = item[1]._node.options.lock
    return -1 if lock is None else lock._serial


def _call(function: Callable[..., R], first: Handle[Any] | None, /, *args: Any, **kwargs: Any) -> R:
    values: dict[Any, Any] = {-1: first, **dict(enumerate(args)), **kwargs}
    handles = [(key, h) for key, arg in values.items() if (h := find_handle(arg)) is not None]
    leases: list[tuple[Handle[Any], Lease[Any]]] = []

    def body() -> R:
        for key, handle in sorted(handles, key=_lock_order):
            leases.append((handle, handle.lease()))
            values[key] = leases[-1][1].value
        return function(*[values[i] for i in range(len(args))], **{k: values[k] for k in kwargs})

    def release() -> None:
        values.clear()  # a traceback must not keep a value alive past its destructor
        for _, lease in reversed(leases):
            lease.release()
        for handle, lease in leases:
            if lease.cancelled:
                handle._node._cut_off()

    return always(body, release)
