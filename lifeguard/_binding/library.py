"""A shared library that is a handle."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from .._core import cffi_objects
from .._core.arguments import wrong_type
from .._core.guards import guard
from .._core.handle import Handle, HandleLike, require_handle
from .._core.library import LibraryHandle, forget_unmapped, keep_loaded
from .._platform import mappings
from .._platform.stdlib import cached_property
from .signature import Guarded
from .unloader import Unloader

_UNSET: Any = object()


class Library(LibraryHandle):
    """A shared library. A lease gives its `ctypes.CDLL`, or its cffi library object.

    It stays mapped after close, unless `unload=True`. Then it is unloaded after all that it owns or
    that needs it, once no live thread but the main one has called into it. What it keeps lasts as
    long as it is mapped.
    """

    __module__ = "lifeguard"

    def __init__(
        self, path: str | os.PathLike[str], *, owner: HandleLike | None = None, unload: bool = False
    ) -> None:
        self._open(path, owner, unload, None)

    @classmethod
    def from_cffi(
        cls,
        ffi: Any,
        path: str | os.PathLike[str],
        *,
        owner: HandleLike | None = None,
        unload: bool = False,
    ) -> Library:
        """Open a library whose functions `ffi` has declared."""
        if not hasattr(ffi, "dlopen"):
            raise wrong_type("ffi", "a cffi.FFI", ffi)
        library = cls.__new__(cls)
        library._open(path, owner, unload, ffi)
        return library

    @classmethod
    def wrap(cls, library: Any, *, owner: HandleLike | None = None) -> Library:
        """Guard a `ctypes.CDLL` or a cffi library that is loaded already. It is never unloaded."""
        if isinstance(library, ctypes.CDLL):
            path: str | None = os.fsdecode(library._name or "the program")
        else:
            path = cffi_objects.library_name(library)
        if path is None:
            raise wrong_type("library", "a ctypes.CDLL, or what ffi.dlopen returned", library)
        wrapped, name = cls.__new__(cls), os.path.basename(path)
        wrapped._file = None
        Handle.__init__(wrapped, library, None, name=name, owner=owner, after_fork="reuse")
        wrapped._describe(None, _stays_mapped)
        if not isinstance(library, ctypes.CDLL):  # cffi unloads a library when it is collected
            keep_loaded(library)
        return wrapped

    def _open(
        self, path: str | os.PathLike[str], owner: HandleLike | None, unload: bool, ffi: Any
    ) -> None:
        given: object = path
        if given is None:
            raise TypeError("path is None; did ctypes.util.find_library() find no such library?")
        path = os.fsdecode(path)
        parent = None if owner is None else require_handle("owner", owner)
        if not path:
            raise ValueError("path must name a shared library")
        try:
            cdll = ctypes.CDLL(path, use_errno=True)
        except OSError as error:
            raise OSError(f"cannot load the library {path!r}: {error}") from None
        self._file = mappings.file_of(cdll)
        unloader = Unloader(cdll) if unload and self._file else None
        # Given a handle and not a path, cffi does not unload the library when it is collected.
        value = cdll if ffi is None else ffi.dlopen(ffi.cast("void *", cdll._handle))
        destroy = None if unloader is None else partial(_unload, unloader)
        name = os.path.basename(path)
        super().__init__(value, destroy, name=name, owner=parent, after_fork="reuse")
        if unloader is not None:
            self._track(unloader.note_caller)
        self._describe(self._file, _stays_mapped if unloader is None else unloader.call_off)

    def function(
        self,
        symbol: str,
        restype: Any = _UNSET,
        argtypes: Sequence[Any] = _UNSET,
        errcheck: Callable[..., Any] | None = None,
    ) -> Guarded[Callable[..., Any]]:
        """A guarded function, which also leases the library. With cffi, give only the symbol."""
        if not isinstance(symbol, str):
            raise wrong_type("symbol", "a string", symbol)

        def look_up(loaded: Any) -> Any:
            is_ctypes = isinstance(loaded, ctypes.CDLL)
            if is_ctypes and (restype is _UNSET or argtypes is _UNSET):
                raise TypeError(f"{symbol!r} needs its restype and argtypes")
            if not is_ctypes and (restype is not _UNSET or argtypes is not _UNSET or errcheck):
                raise TypeError(f"{symbol!r} takes its types from the cffi declarations")
            try:
                function = loaded[symbol] if is_ctypes else getattr(loaded, symbol)
            except AttributeError as error:
                raise AttributeError(f"{self.name!r} has no function {symbol!r}: {error}") from None
            if is_ctypes:
                function.restype, function.argtypes = restype, argtypes
                if errcheck is not None:
                    function.errcheck = errcheck
            elif not callable(function):
                raise TypeError(f"{symbol!r} in {self.name!r} is not a function")
            return function

        guarded: Guarded[Callable[..., Any]] = guard(self._look_into(look_up), self)
        return guarded

    @cached_property
    def functions(self) -> Functions:
        """Each function, as an attribute: guarded, and with the types that it has been given."""
        return Functions(self)

    @property
    def mapped(self) -> bool:
        """Whether the library's code is in this process now, whoever is keeping it there."""
        return self._file is None or mappings.is_mapped(self._file)


def _stays_mapped() -> bool:
    return True


def _unload(unloader: Unloader, value: object) -> None:
    unloader.unload(value)
    forget_unmapped()


class Functions:
    """The functions of a library. Each is looked up once, and is a plain attribute from then on."""

    def __init__(self, library: Library) -> None:
        self.__library = library

    def __getattr__(self, symbol: str) -> Guarded[Callable[..., Any]]:
        if symbol.startswith("__") and symbol.endswith("__"):
            raise AttributeError(symbol)
        library = self.__library

        def look_up(loaded: Any) -> Any:
            try:
                function = getattr(loaded, symbol)
                if not callable(function):
                    raise AttributeError("it is a variable or a constant")
            except AttributeError as error:
                message = f"{library.name!r} has no function {symbol!r}: {error}"
                raise AttributeError(message) from None
            return function

        guarded: Guarded[Callable[..., Any]] = guard(library._look_into(look_up), library)
        setattr(self, symbol, guarded)
        return guarded

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"the functions of {self.__library.name!r} cannot be copied or pickled")
