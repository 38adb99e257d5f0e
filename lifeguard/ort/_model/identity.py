"""Telling whether a model's files are still the ones that were loaded.

Only a hash of the whole file will do. A copy can keep a file's size, inode and time of
modification, and on another machine those mean nothing.

Hashing adds about a third to a load, so the hashes are remembered. The key has the time of the
inode's last change, which no program can set. A file can change twice within one tick of the clock,
so a hash is remembered only if the file was at rest when it was read.
"""

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

_SMALL = 16 << 20  # bytes
_PIECES, _PIECE = 256, 4096  # the sample of a larger file
_TICK = 2.0  # seconds; that of the coarsest file system


class Stamp(NamedTuple):
    size: int
    inode: int
    modified: int  # these two are times in ns
    changed: int  # also by a new link, mode or owner; on Windows, the time of creation

    @property
    def content(self) -> tuple[int, int, int]:
        return self.size, self.inode, self.modified


@dataclass(frozen=True)
class Fingerprint:
    """The fields are those of pickle format 2."""

    stamp: tuple[int, ...]  # size, inode, and time of modification in ns
    sample: bytes  # the hash of a small file, or of pieces of a large one
    digest: bytes | None = None  # the hash of a large file

    @classmethod
    def take(cls, path: str) -> Self:
        stamp = _stamp(path)
        is_at_rest = os.name != "nt" and time.time() - stamp.changed / 1e9 > _TICK
        hashes = _hashes if is_at_rest else _hashes.__wrapped__
        return cls(stamp.content, *hashes(path, stamp))

    @property
    def size(self) -> int:
        return self.stamp[0]

    def matches(self, path: str) -> bool:
        now = self.take(path)
        return (now.sample, now.digest) == (self.sample, self.digest)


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


@contextlib.contextmanager
def not_overwritten(paths: Iterable[str]) -> Iterator[None]:
    """Fail a load if a file was written in place meanwhile: it may have read parts of two versions.

    A file that has had another renamed over it is whole, so that passes.
    """
    before = stamps(filter(os.path.isfile, paths))
    yield
    for path, now in stamps(before).items():
        was = before[path]
        if now.inode == was.inode and now.content != was.content:
            raise RuntimeError(
                f"{path!r} was overwritten while it was being loaded. Load it again, and publish "
                "a new version by renaming it over the old."
            )


def hash_memory(buffer: Any) -> bytes | None:
    """The hash of weights that are in memory. None if they cannot be read."""
    try:
        return hashlib.sha256(memoryview(buffer).cast("B")).digest()
    except (TypeError, ValueError):
        return None


def _stamp(path: str) -> Stamp:
    status = os.stat(path)
    return Stamp(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(maxsize=4096)
def _hashes(path: str, stamp: Stamp) -> tuple[bytes, bytes | None]:
    size = stamp.size
    with open(path, "rb") as file:
        whole = hashlib.file_digest(file, "sha256").digest()
        if size <= _SMALL:
            return whole, None
        sample = hashlib.sha256()
        for piece in range(_PIECES):
            file.seek((size - _PIECE) * piece // (_PIECES - 1))
            sample.update(file.read(_PIECE))
    return sample.digest(), whole
