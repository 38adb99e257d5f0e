"""Pickling what crosses to another process.

Plain pickle comes first, as it is fast. It cannot do lambdas or local classes, and it refers to
what `__main__` defines by name, though the other process has another `__main__`. cloudpickle does
those.
"""

import copyreg
import pickle
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import CodeType, MemberDescriptorType
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakSet

# A pickle in pieces, and the buffers that it leaves out. Nothing large has been copied yet.
Packed: TypeAlias = tuple[list[Any], list[pickle.PickleBuffer]]

_SMALL = 4096  # bytes, below which an array is cheaper inside the pickle
_LARGEST_FRAME = 1 << 18  # a larger piece is one string of bytes, and holds no names


class _Pieces(list[Any]):
    """A file for a pickler, which writes each large string as it is."""

    write = list.append


class _Packer:
    """A pickler, and what it writes to."""

    def __init__(self, kind: Any, protocol: int) -> None:
        self._pieces = _Pieces()
        self._buffers: list[pickle.PickleBuffer] = []
        keep = self._buffers.append if protocol == 5 else None
        self.pickler = kind(self._pieces, protocol, buffer_callback=keep)

    def pack(self, value: object) -> Packed:
        self.pickler.dump(value)
        self.pickler.memo = {}  # `clear_memo` would keep its size, and clear all of that each time
        packed = self._pieces[:], self._buffers[:]
        del self._pieces[:], self._buffers[:]
        return packed


class _Reducers(dict[type, Any]):
    """A pickler's `dispatch_table`: the usual one, and `_reduce_array`. It never imports numpy."""

    def __missing__(self, kind: type) -> Any:
        if kind is not getattr(sys.modules.get("numpy"), "ndarray", None):
            return copyreg.dispatch_table[kind]
        return self.setdefault(kind, _reduce_array)


# Making a pickler costs more than a small message does. One that has failed is not put back.
_idle: list[_Packer] = []


def pack(value: object) -> Packed:
    try:
        packer = _idle.pop()
    except IndexError:
        packer = _Packer(pickle.Pickler, 5)
        packer.pickler.dispatch_table = _Reducers()
    try:
        packed = packer.pack(value)
    except (pickle.PicklingError, AttributeError):
        return pack_code(value)
    _idle.append(packer)
    for piece in packed[0]:
        if len(piece) < _LARGEST_FRAME and piece.find(b"__main__") >= 0:
            return pack_code(value)
    return packed


def pack_result(value: object) -> Packed:
    """A buffer that is read-only would arrive so too. An older protocol has no such notion."""
    packed = pack(value)
    for buffer in packed[1]:
        if buffer.raw().readonly:
            return pack_code(value, 4)
    return packed


def _reduce_array(array: Any) -> Any:
    """numpy pickles a whole dtype with each array, which is most of the cost of a small call."""
    dtype = array.dtype
    if not dtype.isnative:  # numpy keeps the byte order only of one that is writable and contiguous
        array = array.copy()
    if not (dtype.isbuiltin == 1 and dtype.kind in "biufc" and array.flags.c_contiguous):
        return array.__reduce_ex__(5)
    data = bytearray(array.tobytes()) if array.nbytes < _SMALL else pickle.PickleBuffer(array)
    return type(array), (array.shape, dtype.char, data)


def frozen(packed: Packed) -> Packed:
    """A copy that no later change to the value can reach."""
    pieces, buffers = packed
    return [b"".join(pieces)], [pickle.PickleBuffer(bytearray(each.raw())) for each in buffers]


# Code


def pack_code(value: object, protocol: int = 5) -> Packed:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> Any:
            if isinstance(obj, CodeType):
                return _in_file, (self.dispatch_table[CodeType](obj), obj.co_filename)
            recipe = super().reducer_override(obj)
            if not (isinstance(obj, type) and isinstance(recipe, tuple) and len(recipe) == 6):
                return recipe
            _complete.add(obj)
            make, arguments, state, _, _, fill = recipe
            return make, arguments, (fill, state), None, None, _fill_once

    return _Packer(Pickler, protocol).pack(value)


def _in_file(recipe: tuple[Callable[..., CodeType], tuple[object, ...]], name: str) -> CodeType:
    """cloudpickle leaves the file's name out, and a traceback needs it."""
    make, arguments = recipe
    return make(*arguments).replace(co_filename=name)


_complete: WeakSet[type] = WeakSet()


def _fill_once(cls: type, filling: tuple[Callable[[type, object], object], object]) -> None:
    """cloudpickle knows a class that comes back, but would overwrite its methods with copies, which
    see copies of the globals.
    """
    if cls not in _complete:
        fill, state = filling
        fill(cls, state)
        _complete.add(cls)


# Exceptions

_State: TypeAlias = Mapping[str, object]
_PLAIN = str | bytes | int | float | None


class WorkerError(Exception):
    """The cause of an exception that a worker raised. Its text is the traceback there."""


class Raised(NamedTuple):
    """An exception on its way. Each form is less complete than the last, and likelier to load."""

    forms: list[bytes]
    summary: str
    traceback: str

    def rebuild(self) -> BaseException:
        error: BaseException = RuntimeError(f"the worker raised {self.summary}")
        for form in self.forms:
            try:
                error = pickle.loads(form)
                break
            except Exception:
                continue
        error.__cause__ = WorkerError(f"in the worker:\n{self.traceback}")
        return error


def capture(error: BaseException) -> Raised:
    forms = []
    for way in _as_it_is, _with_plain_values:
        try:
            forms.append(b"".join(pack_code(way(error), 4)[0]))
        except Exception:
            continue
    summary = traceback.format_exception_only(error)[0].strip()
    return Raised(forms, summary, "".join(traceback.format_exception(error)).rstrip())


class _Recipe:
    """Pickle would call the class with `args`, which is wrong for most with an `__init__`."""

    def __init__(self, error: BaseException, args: tuple[object, ...], state: _State) -> None:
        if isinstance(error, BaseExceptionGroup):
            args = error.message, [_Member(each) for each in error.exceptions]
        self._recipe = _new_error, (type(error), args), state, None, None, _set_fields

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


class _Member:
    """Each exception in a group has its own forms to fall back on."""

    def __init__(self, error: BaseException) -> None:
        self._raised = capture(error)

    def __reduce__(self) -> tuple[Any, ...]:
        return Raised.rebuild, (self._raised,)


def _fields(error: BaseException) -> _State:
    """Its attributes, with its slots and the plain fields of a built-in class, such as `lineno`."""
    state = dict(vars(error))
    for cls in type(error).__mro__:
        for name, member in vars(cls).items():
            if isinstance(member, MemberDescriptorType) and not name.startswith("__"):
                value = getattr(error, name, None)
                if cls.__module__ != "builtins" or (
                    value is not None and isinstance(value, _PLAIN)
                ):
                    state[name] = value
    return state


def _set_fields(error: BaseException, state: _State) -> None:
    for name, value in state.items():
        with suppress(AttributeError):  # it is read-only
            object.__setattr__(error, name, value)


def _builtin_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if base.__module__ == "builtins")


def _new_error(cls: type, args: tuple[object, ...]) -> object:
    base = _builtin_base(cls)
    error = base.__new__(cls, *args)
    base.__init__(error, *args)
    return error


def _as_it_is(error: BaseException) -> object:
    cls = type(error)
    if cls.__reduce__ is not _builtin_base(cls).__reduce__:
        return error
    return _Recipe(error, error.__reduce__()[1], _fields(error))  # type: ignore[arg-type]


def _with_plain_values(error: BaseException) -> object:
    args = tuple(each if isinstance(each, _PLAIN) else repr(each) for each in error.args)
    state = {name: each for name, each in _fields(error).items() if isinstance(each, _PLAIN)}
    return _Recipe(error, args, state)
