"""Copies of a session's metadata.

The stock objects point into the native session. Some keep it alive after close, and the memory
infos dangle once it has gone. The copies have the same attributes and pass the same isinstance().
"""

import copy
from typing import Any

from onnxruntime.capi import _pybind_state as native

_DESCRIPTIONS = (
    "_inputs_meta",
    "_outputs_meta",
    "_overridable_initializers",
    "_input_meminfos",
    "_output_meminfos",
    "_model_meta",
)
_PLAIN = (
    "_fallback_providers",
    "_from_model_package",
    "_input_epdevices",  # these belong to the environment
    "_model_path",
    "_profiling_start_time_ns",
    "_provider_options",
    "_providers",
    "_read_config_from_model",
    "_sess_options",  # already a copy
)
# The attributes of a stock session that stay readable after close.
ATTRIBUTES = _DESCRIPTIONS + _PLAIN


class Description:
    def __init__(self, original: Any) -> None:
        self._class: type = type(original)
        self._values: dict[str, Any] = {}
        self._errors: dict[str, tuple[Any, ...]] = {}  # stock fails only when such text is read
        for name in _properties(self._class):
            try:
                self._values[name] = getattr(original, name)
            except UnicodeDecodeError as error:
                self._errors[name] = error.args
        self._text = object.__repr__(original) if self._errors else str(original)
        for name, value in self._values.items():
            if not isinstance(value, list | dict):  # stock gives a new one of those each time
                setattr(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._class

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_errors", ()):
            raise UnicodeDecodeError(*self._errors[name])
        try:
            return copy.copy(vars(self)["_values"][name])
        except KeyError:
            raise AttributeError(name) from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._values]

    def __repr__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[Any, ...]:
        """So that it can leave an isolated session. Pickle's own way would believe `__class__`."""
        return object.__new__, (type(self),), vars(self)


class Subgraph(Description):
    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self._nodes = [Description(node) for node in original.get_nodes()]

    def get_nodes(self) -> list[Description]:
        return self._nodes.copy()


def _properties(cls: type) -> list[str]:
    return [name for name, item in vars(cls).items() if isinstance(item, property)]


def read(stock: Any) -> dict[str, Any]:
    """Copy those of ATTRIBUTES that this version of the stock session has."""
    attributes = vars(stock)
    return {
        name: _detach(attributes[name]) if name in _DESCRIPTIONS else attributes[name]
        for name in ATTRIBUTES
        if name in attributes
    }


def read_assignments(stock: Any) -> list[Subgraph]:
    return list(map(Subgraph, stock.get_provider_graph_assignment_info()))


def _detach(original: Any) -> Any:
    if original is None:
        return None
    if isinstance(original, list):
        return [_detach(item) for item in original]
    description = Description(original)
    if isinstance(original, native.OrtMemoryInfo):
        return _real_memory_info(description) or description
    return description


def _real_memory_info(info: Description) -> Any:
    """Rebuild a memory info that native functions accept, if the constructor knows its device."""
    try:
        rebuilt = native.OrtMemoryInfo(
            info.name, info.allocator_type, info.device_id, info.mem_type
        )
    except (RuntimeError, TypeError, ValueError):
        return None
    return rebuilt if Description(rebuilt)._values == info._values else None
