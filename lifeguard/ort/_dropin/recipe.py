"""What it takes to load the same model again: after a fork, from a pickle, or on other providers.

Pickles are written in format 2. Format 1 is still read. It lacks these fields:

    files           {path: ((size, inode, mtime in ns), sample, digest or None)}; see identity.py
    accelerators    the providers, other than the CPU's, that the session was using
"""

import dataclasses
import os
import pickle
from dataclasses import dataclass
from typing import Any, Self

from .._model import identity, protobuf
from .._model.identity import Fingerprint
from . import providers as arguments
from .options import DATA_FOLDER, Options, absolute

_FORMATS = 1, 2

# With these a session points into memory that is not its own. For the first, that is a copy of the
# bytes which the stock binding frees before the first run. For the second, it is the caller's.
_BORROW_BYTES = "session.use_ort_model_bytes_for_initializers"
_BORROW_BUFFERS = "session.use_external_initializer_file_buffers_directly"

_COMPILED_AT = "ep.context_file_path"


@dataclass(frozen=True)
class Recipe:
    model: str | bytes  # an absolute path, or the model itself
    options: Options
    providers: Any
    provider_options: Any
    keywords: dict[str, Any]
    files: dict[str, Fingerprint] | None = None  # None until the first load
    accelerators: tuple[str, ...] = ()
    memory: tuple[bytes | None, ...] = ()  # what `hash_memory` gave at the first load

    @classmethod
    def note(
        cls, model: Any, options: Any, providers: Any, provider_options: Any, keywords: Any
    ) -> Self:
        """Note the stock constructor's arguments, which the caller may go on to change."""
        noted = Options.read(options)
        if isinstance(model, str | os.PathLike):
            model = absolute(os.fsdecode(model))
        noted = _without_borrowing(noted, model)
        # Stock ignores the keywords that it does not know, and so keeps no object passed in one.
        kept = {name: value for name, value in keywords.items() if _is_data(value)}
        if (disabled := keywords.get("disabled_optimizers")) is not None:
            kept["disabled_optimizers"] = list(disabled)
        return cls(
            model, noted, arguments.snapshot(providers), arguments.snapshot(provider_options), kept
        )

    def identified(self) -> Self:
        """Note the files that a load would read now."""
        model, options = self.model, self.options
        paths = [model] if isinstance(model, str) else []
        readable = isinstance(model, bytes) or (paths and os.access(model, os.R_OK))
        if readable and all(map(os.path.isfile, paths)):
            folders = [os.path.dirname(path) for path in paths]
            extents, compiled = protobuf.outline(model)
            locations = {extent.location for extent in extents} | set(compiled)
            if compiled and (context := options.entry(_COMPILED_AT)):
                folders.append(os.path.dirname(absolute(context)))
            if folder := options.entry(DATA_FOLDER):
                folders.append(absolute(folder))
            elif locations and not paths:  # a model from bytes finds them in the working directory
                folders.append(os.getcwd())
                options = options.with_entry(DATA_FOLDER, os.getcwd())
            paths += [os.path.join(folder, each) for folder in folders for each in locations]
        files = identity.fingerprints([*paths, *options.libraries()])
        return dataclasses.replace(self, options=options, files=files, memory=self.hash_memory())

    def hash_memory(self) -> tuple[bytes | None, ...]:
        return tuple(map(identity.hash_memory, self.options.external_data()))

    @property
    def has_other_files(self) -> bool:
        return any(path != self.model for path in self.files or ())

    @property
    def size(self) -> int:
        """The bytes of the model and its external data."""
        size = len(self.model) if isinstance(self.model, bytes) else 0
        return size + sum(each.size for each in (self.files or {}).values())

    def dump(self, name: str) -> dict[str, Any]:
        unportable = self.options.unportable()
        unportable += arguments.addresses([self.providers, self.provider_options])
        if unportable:
            raise pickle.PicklingError(
                f"cannot pickle {name!r}: these options cannot be carried to another process: "
                f"{', '.join(unportable)}. Build the session there instead."
            )
        files = {path: dataclasses.astuple(each) for path, each in (self.files or {}).items()}
        return {
            "version": _FORMATS[-1],
            "model": self.model,
            "option_properties": self.options.properties,
            "option_calls": self.options.calls,
            "providers": self.providers,
            "provider_options": self.provider_options,
            "keywords": self.keywords,
            "files": files,
            "accelerators": self.accelerators,
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> Self:
        version = state.get("version")
        if version not in _FORMATS:
            raise pickle.UnpicklingError(
                f"this session was pickled in format {version!r}, and this version of lifeguard "
                f"reads up to format {_FORMATS[-1]}"
            )
        try:
            recipe = cls(
                state["model"],
                _without_borrowing(
                    Options(state["option_properties"], state["option_calls"]), state["model"]
                ),
                state["providers"],
                state["provider_options"],
                state["keywords"],
            )
            if version == 1:
                return recipe
            files = {path: Fingerprint(*fields) for path, fields in state["files"].items()}
            # A session that came from format 1, and has not loaded since, knows no files. Its
            # copy has to note them at its own first load.
            return dataclasses.replace(
                recipe, files=files or None, accelerators=state["accelerators"]
            )
        except KeyError as error:
            raise pickle.UnpicklingError(
                f"this session's pickle lacks {error}, which format {version} requires"
            ) from None


def _without_borrowing(options: Options, model: Any) -> Options:
    for key in [_BORROW_BUFFERS] if isinstance(model, str) else [_BORROW_BUFFERS, _BORROW_BYTES]:
        if options.entry(key) != "1":
            continue
        if options.original is not None:
            raise ValueError(
                f"with {key}, onnxruntime could read freed memory. Leave that entry out, or "
                "import lifeguard.ort before making the SessionOptions."
            )
        options = options.with_entry(key, "0")
    return options


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple, set):
        return all(map(_is_data, value))
    return value is None or isinstance(value, str | bytes | int | float)
