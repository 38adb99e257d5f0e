"""The file of known leaks.

It holds nothing that changes when lines move or the project is checked out elsewhere, and has one
entry to a line, sorted, so that it merges and diffs well. Format 1 had no counts. An entry without
one is still read and written, and covers any number of leaks in its own test.
"""

import json
import os
import shutil
import unicodedata
from pathlib import Path
from typing import NamedTuple, TypeAlias, get_args

from .._entry import Kind

VERSION = 2
_SUBJECTS = ("test", "fixture", "run")
_KINDS = [kind for kind in get_args(Kind) if kind != "closed"]


class Damaged(ValueError):
    """Its text is the cause."""


class Leak(NamedTuple):
    subject: str  # "test", "fixture" for one that is wider than a function, or "run"
    name: str  # a node id, or the fixture's module and name
    kind: str
    function: str  # with its module; empty if the line is not known

    def __str__(self) -> str:
        who = self.name if self.subject == "test" else f"{self.subject} {self.name}"
        return f"{who}: {self.kind}" + (f" from {self.function}" if self.function else "")


Counts: TypeAlias = dict[Leak, int | None]  # things, or kilobytes of memory; None for any number


def composed(text: str) -> str:
    """File systems differ in how they spell an accent."""
    return unicodedata.normalize("NFC", text)


def read(path: Path) -> Counts:
    """Raises OSError or Damaged."""
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Damaged(f"it is not valid JSON: {error}") from None
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise Damaged('it has no "version" number, so it is not a baseline')
    if version > VERSION:
        raise Damaged(f"it has version {version}, and needs a newer lifeguard than this one")
    if not isinstance(items := document.get("known"), list):
        raise Damaged('it has no "known" list, so it is not a baseline')
    counts: Counts = {}
    for number, item in enumerate(items, 1):
        leak, count = _entry(item, number)
        earlier = counts.get(leak, 0)  # a merge may have kept both sides of a line
        counts[leak] = None if count is None or earlier is None else max(count, earlier)
    return counts


def _entry(item: object, number: int) -> tuple[Leak, int | None]:
    if isinstance(item, dict):
        count = item.get("count")
        is_count = count is None or (type(count) is int and count > 0)
        for subject in _SUBJECTS:
            if is_count and item.keys() - {"count"} == {subject, "kind", "function"}:
                fields = item[subject], item["kind"], item["function"] or ""
                if all(isinstance(field, str) for field in fields) and fields[1] in _KINDS:
                    return Leak(subject, *map(composed, fields)), count
    raise Damaged(
        f'entry {number} must have just a "test" or "fixture", a "function", a "kind" '
        f'({", ".join(_KINDS)}) and a whole "count" above 0, but is {json.dumps(item)}'
    )


def write(path: Path, counts: Counts) -> None:
    """Replace the file whole, or raise OSError and leave it as it was."""
    rows = (
        {leak.subject: leak.name, "kind": leak.kind, "function": leak.function or None}
        | {"count": counts[leak]}
        for leak in sorted(counts)
    )
    body = ",".join(f"\n    {json.dumps(row)}" for row in rows)
    path = path.resolve()
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        text = f'{{\n  "version": {VERSION},\n  "known": [{body}\n  ]\n}}\n'
        draft.write_text(text, encoding="utf-8", newline="\n")
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
