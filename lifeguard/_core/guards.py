"""The gate's guards: making one, its calls that are not plain, and recognising one as a hook."""

from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any

from .._gate import gate
from .._platform.interrupts import always
from .._platform.stdlib import CtypesFunction
from . import cffi_objects
from .arguments import check_function
from .node import find_handle, release_all
from .options import DropAware
from .pointers import call_whole, declared_arguments, taking_whole, whole, whole_arguments
from .policy import cut_off, lease_without_lock
from .results import check_result


def guard(function: Callable[..., Any], first: object) -> Any:
    """A wrapper that leases each handle argument, and the handle `first` too unless it is None."""
    wrapper: Any = gate.Guard(function, _call, first)
    wrapper._declared = declared_arguments(function)
    # Copied and pickled as a function is: by name.
    vars(wrapper)["__reduce_ex__"] = lambda _: getattr(function, "__qualname__", "<guarded>")
    update_wrapper(wrapper, function, updated=())
    return wrapper


def library_of(function: Any) -> Any:
    """The Library, if this is a Library's function."""
    while type(function) is not gate.Guard or function._first is None:
        if not isinstance(function, partial | gate.Guard):
            return None
        function = function.func if isinstance(function, partial) else function._function
    return function._first


def as_destructor(function: Any, arguments: int) -> tuple[Callable[..., object], Any]:
    """Check a destructor that may be C. Returns what to call, and its Library if it has one."""
    if type(function) is gate.Guard and function._declared >= arguments:
        return function, function._first or library_of(function)
    if isinstance(function, DropAware):  # ours, and made for each child of a proxy
        return function, None
    check_function("destroy", function)
    return taking_whole(function, arguments), library_of(function)


def is_foreign(function: Any) -> bool:
    """Whether this is a guarded function or a C one, which would be given a handle's own value."""
    while isinstance(function, partial):
        function = function.func
    return isinstance(function, gate.Guard | CtypesFunction) or cffi_objects.is_data(function)


def unguarded(function: Any, value: object) -> partial[Any]:
    """The call `function(value)`, with every wrapper of ours taken off."""
    call = partial(function, value)
    while True:
        if isinstance(call.func, gate.Guard) and not any(map(find_handle, call.args)):
            call = partial(call.func._function, *call.args, **call.keywords)
        elif call.func is call_whole:
            call = partial(call.args[0], *whole_arguments(call.args[0], call.args[1:]))
        else:
            return call


def libraries_of(functions: Iterable[object]) -> list[Any]:
    return list(dict.fromkeys(filter(None, map(library_of, functions))))


def _lock_order(item: tuple[object, Any]) -> int:
    lock = item[1]._node.lock
    return -1 if lock is None else lock._serial


def _call(wrapper: gate.Guard, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values: dict[Any, Any] = {-1: wrapper._first, **dict(enumerate(args)), **kwargs}
    handles = [(key, h) for key, arg in values.items() if (h := find_handle(arg)) is not None]
    wrapper._declared = declared = declared_arguments(wrapper)
    leases: list[Any] = []

    def body() -> Any:
        locks = set()  # one call takes one place in a Limit, however many of its handles share it
        for key, handle in sorted(handles, key=_lock_order):
            lock = handle._node.lock
            leases.append(lease_without_lock(handle) if lock and lock in locks else handle.lease())
            locks.add(lock)
            values[key] = leases[-1].__enter__()
            if type(key) is int and key >= declared:
                values[key] = whole(values[key])
        positional = (values[i] for i in range(len(args)))
        result = gate.catching(
            wrapper._function, *positional, **{key: values[key] for key in kwargs}
        )
        if leases:
            check_result(result)
        return result

    def release() -> None:
        values.clear()  # a traceback must not keep a value alive past its destructor
        release_all(leases)
        if any(lease.cancelled for lease in leases):
            cut_off()

    return always(body, release)
