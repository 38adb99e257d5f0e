"""Loading external data so that the session does not depend on its files.

ONNX Runtime maps those files for as long as the session lasts. A `cp` over one would change the
session's answers, or kill the process with SIGBUS. There are two ways to prevent that:

- `in_memory` gives buffers, which ONNX Runtime copies from. It does so only for the main graph's
  initializers, and older versions of its Python package cannot be given any.
- `in_a_folder` works for every tensor. It copies the files to a temporary folder, which is removed
  after the load, so that the mapped files have no name.

A `cp` may come during the load too, so neither of them maps the original files.
"""

import contextlib
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator

from . import protobuf
from .protobuf import Source


class ExternalData:
    """The files that a model names. `folder` is where a model from bytes finds them."""

    def __init__(self, model: Source, folder: str | None) -> None:
        self._model = model
        is_path = isinstance(model, str)
        self._folder = folder or os.path.dirname(model if isinstance(model, str) else "") or "."
        is_readable = not is_path or (os.path.isfile(model) and os.access(model, os.R_OK))
        extents = protobuf.outline(model).extents if is_readable else []
        self.is_in_main_graph = all(extent.in_main_graph for extent in extents)
        self.locations = sorted({extent.location for extent in extents})
        self.is_complete = all(os.path.isfile(self._path(each)) for each in self.locations)
        self.locations = [each for each in self.locations if os.path.isfile(self._path(each))]
        if not all(map(self._is_inside, self.locations)):
            self.locations = []  # ONNX Runtime refuses such a model, and must get to do so

    @property
    def paths(self) -> list[str]:
        return [self._path(location) for location in self.locations]

    def _path(self, location: str) -> str:
        return os.path.join(self._folder, location)

    def _is_inside(self, location: str) -> bool:
        """A model may name only files in its folder, or in that of the file which it links to."""
        if os.path.isabs(location) or os.path.normpath(location).startswith(os.pardir + os.sep):
            return False
        folders = [os.path.realpath(self._folder)]
        if isinstance(self._model, str):
            folders.append(os.path.dirname(os.path.realpath(self._model)))
        path = os.path.realpath(self._path(location))
        return any(path.startswith(os.path.join(folder, "")) for folder in folders)

    @contextlib.contextmanager
    def in_memory(self) -> Iterator[list[mmap.mmap | bytes]]:
        """Give a buffer for each location."""
        with contextlib.ExitStack() as stack:
            buffers: list[mmap.mmap | bytes] = []
            for path in self.paths:
                with open(path, "rb") as file:
                    if size := os.fstat(file.fileno()).st_size:
                        # Unlike that of `bytes`, this memory goes straight back to the system.
                        buffer = stack.enter_context(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
                        file.readinto(buffer)
                        buffers.append(buffer)
                    else:
                        buffers.append(b"")
            yield buffers

    @contextlib.contextmanager
    def in_a_folder(self) -> Iterator[str]:
        """Give the path of a copy of the model. The errors of the block name the original."""
        with contextlib.ExitStack() as stack:
            try:
                # Windows cannot remove a file that is mapped.
                made = tempfile.TemporaryDirectory(prefix="lifeguard-", ignore_cleanup_errors=True)
                folder = stack.enter_context(made)
                path = self._copy_to(folder)
            except OSError as error:
                error.add_note("A model's external data is copied for its load. See TMPDIR.")
                raise
            try:
                yield path
            except Exception as error:
                if len(error.args) == 1 and isinstance(error.args[0], str):
                    error.args = (error.args[0].replace(folder, self._folder),)
                raise

    def _copy_to(self, folder: str) -> str:
        for location in self.locations:
            copy = os.path.normpath(os.path.join(folder, location))
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            shutil.copyfile(self._path(location), copy)
        if isinstance(self._model, str):
            return shutil.copyfile(self._model, os.path.join(folder, os.path.basename(self._model)))
        descriptor, path = tempfile.mkstemp(".onnx", dir=folder)
        with open(descriptor, "wb") as file:
            file.write(self._model)
        return path
