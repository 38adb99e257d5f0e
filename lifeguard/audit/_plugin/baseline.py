"""The file of known leaks.

It holds nothing that changes when lines move or the project is checked out elsewhere, and has one
leak to a line, sorted, so that it merges and diffs well.
"""

import json
import os
import shutil
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, get_args

from .._entry import Kind

VERSION = 1
_SUBJECTS = ("test", "fixture")
_KINDS = [kind for kind in get_args(Kind) if kind != "closed"]


class Damaged(ValueError):
    """Its text is the cause."""


class Leak(NamedTuple):
    subject: str  # "test", or "fixture" for one that is wider than a function
    name: str  # a node id, or the fixture's module and name
    kind: str
    function: str  # with its module; empty if the line is not known

    def __str__(self) -> str:
        who = self.name if self.subject == "test" else f"fixture {self.name}"
        return f"{who}: {self.kind}" + (f" from {self.function}" if self.function else "")


def composed(text: str) -> str:
    """File systems differ in how they spell an accent."""
    return unicodedata.normalize("NFC", text)


def read(path: Path) -> set[Leak]:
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
    return {_leak(item, number) for number, item in enumerate(items, 1)}


def _leak(item: object, number: int) -> Leak:
    if isinstance(item, dict):
        for subject in _SUBJECTS:
            if item.keys() == {subject, "kind", "function"}:
                fields = item[subject], item["kind"], item["function"] or ""
                if all(isinstance(field, str) for field in fields) and fields[1] in _KINDS:
                    return Leak(subject, *map(composed, fields))
    raise Damaged(
        f'entry {number} must have just a "test" or "fixture", a "function" and a "kind" '
        f"({', '.join(_KINDS)}), but is {json.dumps(item)}"
    )


def write(path: Path, leaks: Iterable[Leak]) -> None:
    """Replace the file whole, or raise OSError and leave it as it was."""
    rows = (
        json.dumps({leak.subject: leak.name, "kind": leak.kind, "function": leak.function or None})
        for leak in sorted(leaks)
    )
    body = ",".join(f"\n    {row}" for row in rows)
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
