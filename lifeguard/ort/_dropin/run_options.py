"""RunOptions of a run's own, so that stopping it stops no other.

The only way to stop a run is the `terminate` flag of its options. That is sticky, and callers share
one RunOptions among runs and sessions. So each run gets a copy. ONNX Runtime cannot list a
RunOptions' config entries or adapters, so importing this module wraps the methods that add one, as
options.py does for SessionOptions. It wraps `terminate` too, to pass the caller's flag on.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

from onnxruntime import RunOptions

from .options import watch

_terminate: Any = RunOptions.terminate
_PROPERTIES = [
    name
    for name, item in vars(RunOptions).items()
    if isinstance(item, property) and item is not _terminate
]


class OwnOptions(RunOptions):  # type: ignore[misc]
    """As the class was before it was wrapped."""

    __init__ = RunOptions.__init__
    add_run_config_entry = RunOptions.add_run_config_entry
    terminate = _terminate

    # The stock run asks its options for a CUDA graph's id, and for want of one they throw. A C++
    # exception takes ten times a small run. Setting the id would change what is captured.
    get_run_config_entry = staticmethod(dict[str, str]().get)


@dataclass
class _Notes:
    complete: bool = False  # false for options that were made before this module was imported
    entries: dict[str, str] = field(default_factory=dict)
    adapters: list[Any] = field(default_factory=list)  # the native options only point to them
    copies: set[weakref.ref[OwnOptions]] = field(default_factory=set)


_notes: weakref.WeakKeyDictionary[Any, _Notes] = weakref.WeakKeyDictionary()


def copy_of(options: Any) -> OwnOptions | None:
    """None if they cannot be copied, or are not RunOptions at all."""
    notes = _notes.get(options) if isinstance(options, RunOptions) else None
    if notes is None or not notes.complete:
        return None
    copy: OwnOptions = OwnOptions()
    for name in _PROPERTIES:
        setattr(copy, name, getattr(options, name))
    entries = notes.entries.copy()
    copy.get_run_config_entry = entries.get
    for entry in entries.items():
        copy.add_run_config_entry(*entry)
    for adapter in notes.adapters:
        copy.add_active_adapter(adapter)
    # `_set_terminate` takes these two steps in the opposite order, so one side sees both.
    notes.copies.add(weakref.ref(copy, notes.copies.discard))
    if options.terminate:
        copy.terminate = True
    return copy


def _set_terminate(options: Any, terminate: bool) -> None:
    _terminate.fset(options, terminate)
    if terminate and (notes := _notes.get(options)) is not None:
        for each in notes.copies.copy():
            if (copy := each()) is not None:
                copy.terminate = True


def _note_creation(options: Any, name: str) -> None:
    _notes[options] = _Notes(complete=True)


def _note_entry(options: Any, name: str, key: str, value: str) -> None:
    _notes.setdefault(options, _Notes()).entries[key] = value


def _note_adapter(options: Any, name: str, adapter: Any) -> None:
    _notes.setdefault(options, _Notes()).adapters.append(adapter)


watch(RunOptions, "__init__", _note_creation)
watch(RunOptions, "add_run_config_entry", _note_entry)
watch(RunOptions, "add_active_adapter", _note_adapter)
RunOptions.terminate = property(_terminate.fget, _set_terminate, doc=_terminate.__doc__)
