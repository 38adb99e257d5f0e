"""Telling whether a model's files are still the ones that were loaded.

Times and inodes alone will not do: a small file can be rewritten within one tick of the clock, and
on another machine they mean nothing. Hashing gigabytes at every load will not do either. So a load
hashes a sample, which for a small file is all of it, and a large file is hashed whole only when the
session is pickled.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

_SMALL = 16 << 20  # bytes
_PIECES, _PIECE = 256, 4096  # the sample of a larger file

Stamp = tuple[int, int, int]


@dataclass
class Fingerprint:
    stamp: Stamp
    sample: bytes
    digest: bytes | None = None  # of the whole of a large file

    @classmethod
    def take(cls, path: str) -> Self:
        return cls(_stamp(path), _sample(path))

    @property
    def size(self) -> int:
        return self.stamp[0]

    def matches(self, path: str) -> bool:
        now = self.take(path)
        if (now.size, now.sample) != (self.size, self.sample):
            return False
        if self.size <= _SMALL or now.stamp == self.stamp:
            return True
        return self.digest is not None and self.digest == _digest(path)

    def complete(self, path: str) -> None:
        """Make this match a copy of the file too, if the file is still there to be read."""
        if self.size > _SMALL and self.digest is None:
            with contextlib.suppress(OSError):
                digest = _digest(path)
                if self.matches(path):
                    self.digest = digest


def fingerprints(paths: Iterable[str]) -> dict[str, Fingerprint]:
    """Take those that can be read. A pipe is passed over, as reading it would empty it."""
    found = {}
    for path in filter(os.path.isfile, paths):
        with contextlib.suppress(OSError):
            found[path] = Fingerprint.take(path)
    return found


def stamps(paths: Iterable[str]) -> dict[str, Stamp]:
    """A quick look, which shows whether files were replaced during a load."""
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):
            found[path] = _stamp(path)
    return found


def sample_memory(buffer: Any) -> bytes | None:
    """The same sample, of weights that are in memory. None if they cannot be read."""
    try:
        data = memoryview(buffer).cast("B")
    except (TypeError, ValueError):
        return None
    size = len(data)
    if size <= _SMALL:
        return hashlib.sha256(data).digest()
    pieces = b"".join(data[start : start + _PIECE] for start in _starts(size))
    return hashlib.sha256(b"%d " % size + pieces).digest()


def _starts(size: int) -> list[int]:
    return [(size - _PIECE) * piece // (_PIECES - 1) for piece in range(_PIECES)]


def _stamp(path: str) -> Stamp:
    status = os.stat(path)
    return status.st_size, status.st_ino, status.st_mtime_ns


def _sample(path: str) -> bytes:
    if (size := os.path.getsize(path)) <= _SMALL:
        return _digest(path)
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        for start in _starts(size):
            file.seek(start)
            digest.update(file.read(_PIECE))
    return digest.digest()


def _digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
