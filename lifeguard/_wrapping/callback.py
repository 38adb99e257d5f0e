"""Function pointers for C to call.

C calls machine code that ctypes or cffi generates, and frees along with the pointer object. So the
handle keeps that object until after its destructor. A library that does not wait for its own
threads may have one more call on the way by then, so the pointer goes through three states:

    live      the handle keeps it, and a call runs the function
    retired   a call returns zero; it is freed once `_RETIRED` newer ones have been retired
    stale     it was called while retired, so C has not let go of it; it is never freed
"""

import ctypes
import weakref
from collections import deque
from collections.abc import Callable
from types import MethodType
from typing import Any

from .._core.log import log
from .._core.options import runs_later, wrong_type
from .._stdlib import CtypesFunction
from . import cffi_objects
from .immortal import immortal

_RETIRED = 4096

_retired: deque[object] = immortal(deque(maxlen=_RETIRED))
_stale: set[object] = immortal(set())


def callback(handle: Any, pin: Callable[[], Any], ctype: Any, function: Callable[..., Any]) -> Any:
    """`pin()` gives a lease until the resource is destroyed, and None from then on."""
    if not callable(function):
        raise wrong_type("function", "callable", function)
    if runs_later(function):
        raise TypeError("a callback cannot be a generator or async function: it would never run")
    target = _Target(handle.name, pin, function)
    if isinstance(ctype, type) and issubclass(ctype, CtypesFunction):
        _make_ctypes_pointer(ctype, target)
    elif cffi_objects.is_type(ctype) and ctype.kind == "function":
        _make_cffi_pointer(ctype, target)
    else:
        expected = 'a ctypes prototype, or a cffi type such as ffi.typeof("int (*)(void *)")'
        raise wrong_type("ctype", expected, ctype)
    handle.keep(object(), _Live(target))
    return target.pointer


class _Target:
    """What a function pointer calls. Nothing that goes wrong in it can be raised in C."""

    __slots__ = ("convert", "function", "instance", "name", "pin", "pointer", "zero")

    def __init__(self, name: str, pin: Callable[[], Any], function: Callable[..., Any]) -> None:
        self.name, self.pin = name, pin
        self.function: Any = function
        self.instance: Callable[[], Any] | None = None
        if isinstance(function, MethodType):
            self.function, self.instance = function.__func__, _weakly(function.__self__)
        self.pointer: Any = None
        self.zero: Any = None
        self.convert: Callable[[Any], object] | None = None  # raises if C cannot be given a result

    def __call__(self, *args: Any) -> Any:
        try:
            if (function := self.function) is None:
                _stale.add(self)
            elif (lease := self.pin()) is not None:
                with lease:
                    return self._run(function, args)
        except BaseException as error:
            self.report(type(error), error, None)
        return self.zero

    def _run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if self.instance is None:
            result = function(*args)
        elif (instance := self.instance()) is not None:
            result = function(instance, *args)
        else:
            return self.zero
        if self.convert is None:
            return None
        self.convert(result)
        return result

    def report(self, _kind: object, error: BaseException, _traceback: object) -> None:
        log(f"a callback of {self.name!r} failed, and returned zero to C", error)


class _Live:
    """What the handle keeps. Dropping it retires the pointer."""

    __slots__ = ("target",)

    def __init__(self, target: _Target) -> None:
        self.target = target

    def __del__(self, retire: Callable[[object], None] = _retired.append) -> None:
        retire(self.target)
        self.target.function = None


def _weakly(instance: object) -> Callable[[], Any]:
    try:
        return weakref.ref(instance)
    except TypeError:
        raise TypeError(
            f"a callback holds its method's object weakly, which {type(instance).__name__} does "
            'not allow; add "__weakref__" to its __slots__, or pass a plain function'
        ) from None


def _make_ctypes_pointer(prototype: Any, target: _Target) -> None:
    target.pointer = prototype(target)
    # Given a result that it cannot convert, ctypes returns uninitialised memory to C.
    target.convert = restype = target.pointer.restype
    if restype is not None and restype is not ctypes.py_object:
        target.zero = restype().value


def _make_cffi_pointer(ctype: Any, target: _Target) -> None:
    cffi = cffi_objects.backend()
    target.pointer = cffi.FFI().callback(ctype, target, onerror=target.report)
    if ctype.result.kind != "void":
        target.zero = cffi.newp(cffi.new_pointer_type(ctype.result))[0]
        target.convert = id  # cffi converts it, and passes a failure to `onerror`
