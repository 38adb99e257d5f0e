"""What a load leaves behind: a result that has to be closed, or an error."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType

from ..._core.arguments import RUNS_LATER, runs_later
from ..._core.closeable import Closeable
from ..._core.node import find_handle
from ..._core.version import retire_version


def own_close(result: object) -> Callable[[], object] | None:
    """A result's `close` method, unless that is async, or would only close its handle."""
    # A class or a module is not what its `close` closes, and cffi would read through a pointer.
    if isinstance(result, type | ModuleType) or type(result).__module__ == "_cffi_backend":
        return None
    close: object = getattr(result, "close", None)
    if not callable(close) or runs_later(close):
        return None
    is_the_handles = getattr(close, "__func__", None) is Closeable.close
    return None if is_the_handles and find_handle(result) is not None else close


def close_result(result: object) -> None:
    handle, close = find_handle(result), own_close(result)
    try:
        if close is not None:
            close()
    finally:
        if handle is not None and not handle.closed:
            retire_version(handle)


def clear_frames(error: BaseException) -> None:
    """A caller may keep the error, which must not keep a half-built model through its traceback."""
    errors, seen = [error], {id(error)}
    for each in errors:
        for frame, _ in traceback.walk_tb(each.__traceback__):
            if not frame.f_code.co_flags & RUNS_LATER:  # clearing one of those would close it
                with suppress(RuntimeError):  # it is still running
                    frame.clear()
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for other in (each.__cause__, each.__context__, *members):
            if other is not None and id(other) not in seen:
                seen.add(id(other))
                errors.append(other)
