"""What it takes to load a session again: after a fork, or from a pickle."""

import copy
import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from .options import Options

_FORMAT = 1


class Stamp(NamedTuple):
    """Changes when the model is rewritten, replaced or removed."""

    size: int = 0
    inode: int = 0
    modified: int = 0


@dataclass(frozen=True)
class Recipe:
    model: str | bytes  # an absolute path, or the model itself
    options: Options
    providers: Any
    provider_options: Any
    keywords: dict[str, Any]

    @classmethod
    def note(
        cls, model: Any, options: Any, providers: Any, provider_options: Any, keywords: Any
    ) -> Self:
        """Note the stock constructor's arguments, which the caller may go on to change."""
        if isinstance(model, str | os.PathLike):
            # Not abspath(), which misreads ".." after a symbolic link.
            path = os.fsdecode(model)
            model = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        return cls(
            model, Options.read(options), snapshot(providers), snapshot(provider_options), keywords
        )

    def stamp(self) -> Stamp:
        if isinstance(self.model, bytes):
            return Stamp(len(self.model))
        try:
            status = os.stat(self.model)
        except (OSError, TypeError, ValueError):  # the load has the error for these
            return Stamp()
        return Stamp(status.st_size, status.st_ino, status.st_mtime_ns)

    def dump(self, name: str) -> dict[str, Any]:
        if unportable := self.options.unportable():
            raise pickle.PicklingError(
                f"cannot pickle {name!r}: these options cannot be carried to another process: "
                f"{', '.join(unportable)}. Build the session there instead."
            )
        return {
            "version": _FORMAT,
            "model": self.model,
            "option_properties": self.options.properties,
            "option_calls": self.options.calls,
            "providers": self.providers,
            "provider_options": self.provider_options,
            "keywords": self.keywords,
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> Self:
        if state.get("version") != _FORMAT:
            raise pickle.UnpicklingError(
                f"this session was pickled in format {state.get('version')!r}, and this version "
                f"of lifeguard reads format {_FORMAT}"
            )
        return cls(
            state["model"],
            Options(state["option_properties"], state["option_calls"]),
            state["providers"],
            state["provider_options"],
            state["keywords"],
        )


def snapshot(value: Any) -> Any:
    """Copy the containers of a `providers` or `provider_options` argument."""
    if isinstance(value, tuple):
        return tuple(map(snapshot, value))
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(map(snapshot, value))
    return copy.copy(value) if isinstance(value, dict) else value
