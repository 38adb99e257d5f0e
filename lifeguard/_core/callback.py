"""Function pointers for C to call.

C calls machine code that ctypes or cffi generates, and frees along with the pointer object. So the
handle keeps that object until after its destructor. A library that does not wait for its own
threads may have one more call on the way by then, so the pointer goes through three states:

    live      the handle keeps it, and a call runs the function
    retired   a call is refused; it is freed once `_RETIRED` newer ones have been retired
    stale     it was called while retired, so C has not let go of it; it is never freed

No exception can pass through C. When a call fails or is refused, C gets the error value, and the
exception is left for the guarded call that is running on that thread. With no such call it is
logged.
"""

import ctypes
import sys
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from .._errors import ClosedError
from .._gate import gate
from .._gate.terms import DESTROYING
from .._platform.stdlib import CtypesFunction, keep_forever
from . import cffi_callbacks, cffi_objects
from .arguments import runs_later, wrong_type
from .log import log
from .node import is_cut_off

_RETIRED = 4096

_retired: deque[object] = deque(maxlen=_RETIRED)
_stale: set[object] = set()
keep_forever((_retired, _stale))


def callback(
    handle: Any,
    resource: Any,
    pin: Callable[[], Any],
    ctype: Any,
    function: Callable[..., Any] | None,
    error: object,
) -> Any:
    """`pin()` gives a lease until the resource is destroyed, and None from then on."""
    if not callable(function):
        raise wrong_type("function", "callable", function)
    if runs_later(function):
        raise TypeError("a callback cannot be a generator or async function: it would never run")
    instance = None
    if isinstance(function, MethodType) and not _is_only_reference(function):
        instance, function = _weakly(function.__self__), function.__func__
    code = _Code(handle.name, resource, pin)
    kind = _kind_of(ctype, code, error)
    target = gate.Callback(
        resource, code.pin, function, instance, code.report, kind.fallback, kind.usual, kind.check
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
            self._refuse(self._resource.refusal("C called back, but "))
        else:
            self._refuse(
                ClosedError(
                    f"{self._name!r} is closed, and overlapping callbacks keep putting its "
                    "destructor off; new ones are refused until it starts"
                )
            )
        return None

    def report(self, error: BaseException | None) -> None:
        """Pass on what the function raised. None says that its object has been collected."""
        if error is None:
            self._refuse(
                ClosedError(
                    f"a callback of {self._name!r} is a method of an object that has been "
                    "collected; keep that object, or pass a function that refers to it"
                )
            )
        elif not _leave_for_caller(error) and not (isinstance(error, SystemExit) and is_cut_off()):
            log(f"a callback of {self._name!r} failed, and C got its error value", error)

    def _refuse(self, error: BaseException) -> None:
        """A thread of the library may go on calling for ever, so only the first is logged."""
        if not (_leave_for_caller(error) or self._has_complained or is_cut_off()):
            self._has_complained = True
            log(f"a callback did not run, and C got its error value: {error}")


def _leave_for_caller(error: BaseException) -> bool:
    """False if no guarded call will raise the error, and it is not a mere repeat."""
    caught = gate.caught_here()
    if caught is None:
        return False
    if any(type(each) is type(error) and str(each) == str(error) for each in caught):
        return True  # as when C goes on writing to a full disk
    if caught and (isinstance(error, Exception) or not isinstance(caught[-1], Exception)):
        return False
    caught.append(error)  # the first error, or the first interrupt
    return True


def error_to_raise(caught: list[BaseException], own: BaseException | None) -> BaseException:
    """An interrupt comes first, and then the callback's error, which `own` will have come from."""
    errors = caught[:]
    if own is not None and not isinstance(own, Exception):
        errors.append(own)
    for error in errors[:-1]:
        log("a callback failed, and its caller was then interrupted", error)
    if own is not None and own is not errors[-1]:
        errors[-1].add_note(f"After this error in its callback, the call raised {own!r}")
    return errors[-1]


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


def _is_only_reference(method: MethodType) -> bool:
    """Whether its object would be gone at once if it were held weakly, as in `Sink().write`.

    Any other may be the wrapper of the handle, which a strong reference would keep open for good.
    """
    return sys.getrefcount(method.__self__) <= 2  # the method's, and this argument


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
    fallback: Any = None
    usual: type | None = None
    check: Callable[[Any], object] | None = None


def _kind_of(ctype: Any, code: _Code, error: object) -> _Kind:
    if isinstance(ctype, type) and issubclass(ctype, CtypesFunction):
        kind = _ctypes_kind(ctype, error)
    elif cffi_objects.is_type(ctype) and ctype.kind == "function":
        kind = _cffi_kind(ctype, code, error)
    else:
        expected = 'a ctypes prototype, or a cffi type such as ffi.typeof("int (*)(void *)")'
        raise wrong_type("ctype", expected, ctype)
    if error is not None and kind.check is None:
        raise TypeError("error= is what C gets as the result, and this type of function has none")
    return kind


def _ctypes_kind(prototype: Any, error: object) -> _Kind:
    """Given a result that it cannot convert, ctypes would return uninitialised memory to C."""
    prototype(int)  # raises for a type that ctypes cannot return
    if (restype := prototype().restype) is None:
        return _Kind(prototype)
    zero = None if restype is ctypes.py_object else restype().value
    usual = None if isinstance(zero, bytes | str) else float if type(zero) is float else int
    if error is not None:
        _check_error(restype, error)
    return _Kind(prototype, zero if error is None else error, usual, restype)


def _cffi_kind(ctype: Any, code: _Code, error: object) -> _Kind:
    """cffi checks a result itself, and tells `onerror` of a bad one."""
    cffi = cffi_objects.backend()
    make = partial(cffi_callbacks.make, ctype, error, code.report)
    if ctype.result.kind == "void":
        return _Kind(make)
    store = partial(cffi.newp, cffi.new_pointer_type(ctype.result))
    _check_error(store, error)
    return _Kind(make, store()[0] if error is None else error, int, type)


def _check_error(convert: Callable[[Any], object], error: object) -> None:
    try:
        convert(error)
    except (TypeError, OverflowError) as reason:
        raise TypeError(f"error={error!r} is not a result that C can take: {reason}") from None
