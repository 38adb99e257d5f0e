"""SessionOptions as plain data, so that a session can be rebuilt in another process.

ONNX Runtime cannot list the config entries, dimension overrides or initializers that a
SessionOptions holds, and a copy made from what it can list would silently lose them. So importing
this module wraps the methods that change one, to note each call. They behave as before.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import onnxruntime
from onnxruntime import SessionOptions

MethodCall: TypeAlias = tuple[str, tuple[Any, ...], dict[str, Any]]

# These take only strings, numbers and enums. The others take memory, devices or callbacks.
_PORTABLE_METHODS = {
    "add_free_dimension_override_by_denotation",
    "add_free_dimension_override_by_name",
    "add_provider",
    "add_session_config_entry",
    "clear_ep_context_data_read_func",
    "register_custom_ops_library",
    "set_provider_selection_policy",
}
_NOT_SETTINGS = ("_", "get_", "has_", "set_load_cancellation_flag")
_PROPERTIES = [name for name, item in vars(SessionOptions).items() if isinstance(item, property)]

_calls: weakref.WeakKeyDictionary[Any, list[MethodCall]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Options:
    properties: dict[str, Any]  # those that differ from the defaults
    calls: list[MethodCall]
    original: Any = None  # a SessionOptions whose calls were not seen, and so cannot be copied

    @classmethod
    def read(cls, options: Any) -> Self:
        if options is None:
            return cls({}, [])
        if not isinstance(options, SessionOptions) or options not in _calls:
            return cls({}, [], options)
        defaults = SessionOptions()
        values = {name: getattr(options, name) for name in _PROPERTIES}
        changed = {
            name: value for name, value in values.items() if value != getattr(defaults, name)
        }
        return cls(changed, _calls[options].copy())

    def build(self) -> Any:
        if self.original is not None:
            return self.original
        options = SessionOptions()
        needed = [*self.properties, *(name for name, _, _ in self.calls)]
        if missing := [name for name in needed if not hasattr(options, name)]:
            version = onnxruntime.__version__
            raise ValueError(f"onnxruntime {version} lacks the session options {missing}")
        for name, value in self.properties.items():
            setattr(options, name, value)
        for name, args, kwargs in self.calls:
            getattr(options, name)(*args, **kwargs)
        return options

    def vouch_for(self, copy: Any) -> None:
        """Note the calls behind a copy of these options that ONNX Runtime has made."""
        if self.original is None:
            _calls[copy] = self.calls.copy()

    def unportable(self) -> list[str]:
        """Describe each setting that has no meaning outside this process."""
        if self.original is not None:
            return ["a SessionOptions made before lifeguard.ort was imported"]
        return [
            f"{name}({args[0]!r})" if args and isinstance(args[0], str) else f"{name}()"
            for name, args, _ in self.calls
            if name not in _PORTABLE_METHODS
        ]


def _noting_creation(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        _calls[self] = []

    return wrapper


def _noting_call(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        _calls.get(self, []).append((name, args, kwargs))
        return result

    return wrapper


def _note_changes() -> None:
    SessionOptions.__init__ = _noting_creation(SessionOptions.__init__)
    for name, item in list(vars(SessionOptions).items()):
        if callable(item) and not name.startswith(_NOT_SETTINGS):
            setattr(SessionOptions, name, _noting_call(name, getattr(SessionOptions, name)))


_note_changes()
