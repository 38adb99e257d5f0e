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
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from .._gate import gate
from .._gate.terms import DESTROYING
from .._platform.stdlib import CtypesFunction, keep_forever
from . import cffi_objects
from .arguments import runs_later, wrong_type
from .log import log
from .node import is_cut_off

_RETIRED = 4096

_retired: deque[object] = deque(maxlen=_RETIRED)
_stale: set[object] = set()
keep_forever((_retired, _stale))


def callback(
    handle: Any, resource: Any, pin: Callable[[], Any], ctype: Any, function: Callable[..., Any]
) -> Any:
    """`pin()` gives a lease until the resource is destroyed, and None from then on."""
    if not callable(function):
        raise wrong_type("function", "callable", function)
    if runs_later(function):
        raise TypeError("a callback cannot be a generator or async function: it would never run")
    instance = None
    if isinstance(function, MethodType):
        instance, function = _weakly(function.__self__), function.__func__
    code = _Code(handle.name, resource, pin)
    kind = _kind_of(ctype, code)
    target = gate.Callback(
        resource, code.pin, function, instance, code.report, kind.zero, kind.usual, kind.check
    )
    code.pointer = kind.make_pointer(target)
    handle.keep(object(), _Live(code, target))
    return code.pointer


class _Code:
    """Keeps a pointer's machine code. Each call refers to this, so none is freed while it runs."""

    __slots__ = ("_has_complained", "_name", "_pin", "_resource", "pointer")
    pointer: Any

    def __init__(self, name: str, resource: Any, pin: Callable[[], Any]) -> None:
        self._name, self._resource, self._pin = name, resource, pin
        self._has_complained = False

    def pin(self, note_stale: Callable[[object], None] = _stale.add) -> Any:
        """The gate has refused a call, which may yet belong to whatever received the resource."""
        pin = self._pin()
        if pin is not None:
            return pin
        if self._resource.state > DESTROYING or self._resource.is_invalid:
            note_stale(self)
        elif not self._has_complained:
            self._has_complained = True
            log(
                f"{self._name!r} is closed, and overlapping callbacks keep putting its destructor "
                "off; new ones return zero to C until it starts"
            )
        return None

    def report(self, error: BaseException) -> None:
        if not (isinstance(error, SystemExit) and is_cut_off()):  # as a daemon thread ends at exit
            log(f"a callback of {self._name!r} failed, and returned zero to C", error)


class _Live(NamedTuple):
    """What the handle keeps. Dropping it retires the pointer."""

    code: _Code
    target: gate.Callback

    def __del__(self, retire: Callable[[object], None] = _retired.append) -> None:
        retire(self.code)
        self.target.retire()


def keeps_a_callback(node: Any) -> bool:
    """Whether the resource's destructor, though it be C, may have Python code to call."""
    tables = [node.kept]
    for table in tables:  # what it has received by a transfer is a table within its own
        kept = [cell[0] for cell in table.copy().values() if type(cell) is list and cell]
        if any(type(each) is _Live for each in kept):
            return True
        tables += [
            each for each in kept if type(each) is dict and not any(each is t for t in tables)
        ]
    return False


def _weakly(instance: object) -> Callable[[], Any]:
    try:
        return weakref.ref(instance)
    except TypeError:
        raise TypeError(
            f"a callback holds its method's object weakly, which {type(instance).__name__} does "
            'not allow; add "__weakref__" to its __slots__, or pass a plain function'
        ) from None


class _Kind(NamedTuple):
    """How to make a pointer of one type, and what it may return. See `gate.Callback`."""

    make_pointer: Callable[[Any], Any]
    zero: Any = None
    usual: type | None = None
    check: Callable[[Any], object] | None = None


def _kind_of(ctype: Any, code: _Code) -> _Kind:
    if isinstance(ctype, type) and issubclass(ctype, CtypesFunction):
        return _ctypes_kind(ctype)
    if cffi_objects.is_type(ctype) and ctype.kind == "function":
        return _cffi_kind(ctype, code)
    expected = 'a ctypes prototype, or a cffi type such as ffi.typeof("int (*)(void *)")'
    raise wrong_type("ctype", expected, ctype)


def _ctypes_kind(prototype: Any) -> _Kind:
    """Given a result that it cannot convert, ctypes would return uninitialised memory to C."""
    prototype(int)  # raises for a type that ctypes cannot return
    if (restype := prototype().restype) is None:
        return _Kind(prototype)
    zero = None if restype is ctypes.py_object else restype().value
    usual = None if isinstance(zero, bytes | str) else float if type(zero) is float else int
    return _Kind(prototype, zero, usual, restype)


def _cffi_kind(ctype: Any, code: _Code) -> _Kind:
    """cffi checks a result itself, and tells `onerror` of a bad one."""
    cffi = cffi_objects.backend()
    make = partial(cffi.FFI().callback, ctype, onerror=lambda _kind, error, _: code.report(error))
    if ctype.result.kind == "void":
        return _Kind(make)
    return _Kind(make, cffi.newp(cffi.new_pointer_type(ctype.result))[0], int, type)
