"""A shared library that is a handle."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from .._core.guarded import guard
from .._core.handle import Handle, HandleLike, require_handle
from .._core.node import Node
from .._core.options import wrong_type
from . import loader

_UNSET: Any = object()


class _LibraryNode(Node):
    __slots__ = ()
    serves_all = True


class Library(Handle[Any]):
    """A shared library. A lease gives its `ctypes.CDLL`, or its cffi library object.

    It stays mapped after close, unless `unload=True`. Then it is unloaded after all that it owns or
    that needs it, once no live thread but the main one has called into it.
    """

    __module__ = "lifeguard"
    _node_type = _LibraryNode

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

    def _open(
        self, path: str | os.PathLike[str], owner: HandleLike | None, unload: bool, ffi: Any
    ) -> None:
        path = os.fsdecode(path)
        parent = None if owner is None else require_handle("owner", owner)
        if not path:
            raise ValueError("path must name a shared library")
        try:
            cdll = ctypes.CDLL(path, use_errno=True)
        except OSError as error:
            raise OSError(f"cannot load the library {path!r}: {error}") from None
        self._file = loader.file_of(cdll)
        unloader = loader.Unloader(cdll) if unload and self._file else None
        # Given a handle and not a path, cffi does not unload the library when it is collected.
        value = cdll if ffi is None else ffi.dlopen(ffi.cast("void *", cdll._handle))
        destroy = None if unloader is None else unloader.unload
        name = os.path.basename(path)
        super().__init__(value, destroy, name=name, owner=parent, after_fork="reuse")
        if unloader is not None:
            self._node.options = replace(self._node.options, on_use=unloader.note_caller)
            self._node.slow = True

    def function(
        self,
        symbol: str,
        restype: Any = _UNSET,
        argtypes: Sequence[Any] = _UNSET,
        errcheck: Callable[..., Any] | None = None,
    ) -> Callable[..., Any]:
        """A guarded function, which also leases the library. With cffi, give only the symbol."""
        if not isinstance(symbol, str):
            raise wrong_type("symbol", "a string", symbol)
        node = self._node
        with node.pin():  # a look-up is no call into the library
            if node.is_taken() or node.closed:
                raise node.refusal()
            is_ctypes = isinstance(node.value, ctypes.CDLL)
            if is_ctypes and (restype is _UNSET or argtypes is _UNSET):
                raise TypeError(f"{symbol!r} needs its restype and argtypes")
            if not is_ctypes and (restype is not _UNSET or argtypes is not _UNSET or errcheck):
                raise TypeError(f"{symbol!r} takes its types from the cffi declarations")
            try:
                function = node.value[symbol] if is_ctypes else getattr(node.value, symbol)
            except AttributeError as error:
                raise AttributeError(f"{self.name!r} has no function {symbol!r}: {error}") from None
        if is_ctypes:
            function.restype, function.argtypes = restype, argtypes
            if errcheck is not None:
                function.errcheck = errcheck
        elif not callable(function):
            raise TypeError(f"{symbol!r} in {self.name!r} is not a function")
        return guard(function, self)

    @property
    def mapped(self) -> bool:
        """Whether the library's code is in this process now, whoever is keeping it there."""
        return self._file is None or loader.is_mapped(self._file)
