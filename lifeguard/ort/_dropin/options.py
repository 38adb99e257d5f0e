"""SessionOptions as plain data, so that each load can have options of its own.

ONNX Runtime cannot list the config entries, dimension overrides or initializers that a
SessionOptions holds, and a copy made from what it can list would silently lose them. So importing
this module wraps the methods that change one, to note each call. They behave as before.

The notes also keep alive what the native options merely point to: initializers and buffers.
"""

import copyreg
import dataclasses
import functools
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import onnxruntime
from onnxruntime import SessionOptions

from .._backend.values import bare, constant
from .providers import addresses

MethodCall: TypeAlias = tuple[str, tuple[Any, ...], dict[str, Any]]

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_ADD_ENTRY = "add_session_config_entry"
_ADD_BUFFERS = "add_external_initializers_from_files_in_memory"
_ADD_EXTERNAL = _ADD_BUFFERS, "add_external_initializers"
_LIBRARY = "register_custom_ops_library"
_CANCEL = "set_load_cancellation_flag"  # from onnxruntime 1.22

# The settings that make a load write a file, and the values that turn them off.
_SAVE = "optimized_model_filepath"
COMPILE = "ep.context_enable"
_WRITING_ENTRIES = {
    COMPILE: "0",
    "session.collect_node_memory_stats_to_file": "",
    "session.debug_layout_transformation": "0",
    "session.optimized_model_filepath": "",
}

# These take only strings, numbers and enums. The others take memory, devices or callbacks.
_PORTABLE_METHODS = {
    "add_free_dimension_override_by_denotation",
    "add_free_dimension_override_by_name",
    "add_provider",
    _ADD_ENTRY,
    "clear_ep_context_data_read_func",
    _LIBRARY,
    "set_provider_selection_policy",
}
_NOT_SETTINGS = ("_", "get_", "has_", _CANCEL)
_PROPERTIES = [name for name, item in vars(SessionOptions).items() if isinstance(item, property)]


@dataclass
class _Notes:
    complete: bool = False  # false for options that were made before this module was imported
    calls: list[MethodCall] = field(default_factory=list)
    cancelled: bool = False
    copies: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)  # that loads are using


_notes: weakref.WeakKeyDictionary[Any, _Notes] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Options:
    properties: dict[str, Any]  # those that differ from the defaults
    calls: list[MethodCall]
    original: Any = None  # a SessionOptions whose calls were not all seen, and so cannot be copied

    @classmethod
    def read(cls, options: Any) -> Self:
        if options is None:
            return cls({}, [])
        if not isinstance(options, SessionOptions):
            return cls({}, [], options)  # for the stock constructor to refuse
        notes = _notes.get(options, _Notes())
        calls = notes.calls.copy()
        if not notes.complete:
            return cls({}, calls, options)
        defaults = SessionOptions()
        values = {name: getattr(options, name) for name in _PROPERTIES}
        changed = {
            name: value for name, value in values.items() if value != getattr(defaults, name)
        }
        return cls(changed, list(map(_with_own_initializer, calls)))

    def entry(self, key: str) -> str | None:
        if isinstance(self.original, SessionOptions):
            return _entry(self.original, key)
        values = [args[1] for name, args, _ in self.calls if (name, *args[:1]) == (_ADD_ENTRY, key)]
        return values[-1] if values else None

    def with_entry(self, key: str, value: str) -> Self:
        """Set a config entry. Options that cannot be copied are not changed."""
        others = [call for call in self.calls if (call[0], *call[1][:1]) != (_ADD_ENTRY, key)]
        return dataclasses.replace(self, calls=[*others, (_ADD_ENTRY, (key, value), {})])

    def writing(self) -> list[str]:
        """The settings with which a load writes a file."""
        found = [key for key, off in _WRITING_ENTRIES.items() if self.entry(key) not in (None, off)]
        if self.properties.get(_SAVE) or getattr(self.original, _SAVE, None):
            found.append(_SAVE)
        return found

    def without_writing(self) -> Self:
        properties = {name: value for name, value in self.properties.items() if name != _SAVE}
        calls = [
            (name, args, kwargs)
            for name, args, kwargs in self.calls
            if not (name == _ADD_ENTRY and args[0] in _WRITING_ENTRIES)
        ]
        return dataclasses.replace(self, properties=properties, calls=calls)

    def libraries(self) -> list[str]:
        """The custom-op libraries that are named by a path."""
        paths = [os.fsdecode(args[0]) for name, args, _ in self.calls if name == _LIBRARY]
        return list(filter(os.path.isabs, paths))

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

    def external_data(self) -> list[Any]:
        """The memory that a load copies weights from, and that its owner may then reuse."""
        return [
            getattr(item, "_numpy_obj", item)
            for name, args, _ in self.calls
            if name in _ADD_EXTERNAL
            for item in args[1]
        ]

    def vouch_for(self, copy: Any) -> None:
        """Note the calls behind a copy of these options that ONNX Runtime has made."""
        _notes[copy] = _Notes(self.original is None, self.calls.copy())

    def unportable(self) -> list[str]:
        """Describe each setting that has no meaning outside this process."""
        if self.original is not None:
            return ["a SessionOptions made before lifeguard.ort was imported"]
        found = []
        for name, args, _ in self.calls:
            if name not in _PORTABLE_METHODS:
                found.append(
                    f"{name}({args[0]!r})" if args and type(args[0]) is str else f"{name}()"
                )
            elif name == _ADD_ENTRY:
                found += addresses({args[0]: args[1]})
            else:
                found += addresses(args)
        return found


def lend_files(options: Any, names: list[str], buffers: list[Any]) -> None:
    """Supply external data for one load. Nothing is noted, so nothing keeps the buffers."""
    getattr(SessionOptions, _ADD_BUFFERS).__wrapped__(
        options, names, buffers, list(map(len, buffers))
    )


CAN_LEND_FILES = hasattr(SessionOptions, _ADD_BUFFERS)


def cancel_load(options: Any) -> None:
    if hasattr(options, _CANCEL):
        options.set_load_cancellation_flag(True)


def forward_cancellation(original: Any, copy: Any) -> None:
    """Let the flag that a user sets on their own options cancel a load that uses a copy."""
    if isinstance(original, SessionOptions) and copy is not original:
        notes = _notes[original]
        notes.copies.add(copy)
        if notes.cancelled:
            cancel_load(copy)


def _entry(options: Any, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return None


def _with_own_initializer(call: MethodCall) -> MethodCall:
    """A session would read the caller's array at every run."""
    name, args, kwargs = call
    return (name, (args[0], constant(*args)), kwargs) if name == "add_initializer" else call


def _snapshot(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return list(map(_snapshot, argument))
    return dict(argument) if isinstance(argument, dict) else bare(argument)


def _anchored(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Make the paths that a load reads independent of the working directory."""
    names_a_file = name == _LIBRARY and os.path.dirname(args[0])
    if names_a_file or (name, *args[:1]) == (_ADD_ENTRY, DATA_FOLDER):
        return (*args[:-1], absolute(os.fsdecode(args[-1])))
    return args


def absolute(path: str) -> str:
    """Not abspath(), which misreads ".." after a symbolic link."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _note_creation(options: Any, name: str, *args: Any, **kwargs: Any) -> None:
    _notes[options] = _Notes(complete=True)


def _note_call(options: Any, name: str, /, *args: Any, **kwargs: Any) -> None:
    notes = _notes.setdefault(options, _Notes())
    if name.startswith(("set_", "clear_")):  # which lets go of the earlier callback
        setter = "set_" + name.partition("_")[2]
        notes.calls = [call for call in notes.calls if call[0] != setter]
    notes.calls.append((name, _anchored(name, tuple(map(_snapshot, args))), kwargs))


def _note_cancellation(options: Any, name: str, cancelled: bool) -> None:
    notes = _notes.setdefault(options, _Notes())
    notes.cancelled = cancelled
    for copy in list(notes.copies):
        copy.set_load_cancellation_flag(cancelled)


def watch(cls: type, name: str, note: Callable[..., None]) -> None:
    """Call `note` after each successful call of a method, if this version has it."""
    if (method := getattr(cls, name, None)) is None:
        return

    @functools.wraps(method)
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        note(self, name, *args, **kwargs)
        return result

    setattr(cls, name, wrapper)


def _watch_all() -> None:
    for name, item in list(vars(SessionOptions).items()):
        if callable(item) and not name.startswith(_NOT_SETTINGS):
            watch(SessionOptions, name, _note_call)
    watch(SessionOptions, "__init__", _note_creation)
    watch(SessionOptions, _CANCEL, _note_cancellation)


def _pickle_enums_by_value() -> None:
    """With protocols 0 and 1, the default way to pickle one of these aborts the interpreter."""
    for kind in vars(onnxruntime.capi._pybind_state).values():
        if isinstance(kind, type) and hasattr(kind, "__members__"):
            copyreg.pickle(kind, lambda member: (type(member), (member.value,)))


_watch_all()
_pickle_enums_by_value()
