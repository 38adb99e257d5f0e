"""Entries as JSON and as Graphviz, for programs."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from ._entry import HANDLES, Entry
from ._text import LABELS, printable

VERSION = 1  # of the JSON; raised when a field changes its meaning or goes


def record(entry: Entry) -> dict[str, Any]:
    where = entry.where
    return vars(entry) | {
        "where": where and vars(where),
        "stack": [vars(line) for line in entry.stack],
    }


def json_document(key: str, records: Sequence[dict[str, Any]]) -> str:
    return json.dumps({"version": VERSION, key: records}, indent=2) + "\n"


def dot(entries: Sequence[Entry]) -> str:
    """Arrows point at what is destroyed later: solid at an owner, dashed at a need."""
    statements = ["rankdir=BT", "node [shape=box]", *_statements(entries)]
    return "digraph lifeguard {\n" + "".join(f"  {each};\n" for each in statements) + "}\n"


def _statements(entries: Sequence[Entry]) -> Iterator[str]:
    drawn = {entry.id for entry in entries if entry.kind in HANDLES}
    for index, entry in enumerate(entries):
        where = [] if entry.where is None else [str(entry.where)]
        label = _quoted(entry.name, LABELS[entry.kind], *where)
        if entry.kind not in HANDLES:
            yield f"{entry.kind}{index} [label={label}, shape=ellipse]"
            if entry.id in drawn:
                yield f"{entry.kind}{index} -> handle{entry.id} [style=dotted]"
            continue
        yield f"handle{entry.id} [label={label}]"
        if entry.owner is not None:
            if entry.owner_id not in drawn:  # it is no leak itself
                yield f"handle{entry.owner_id} [label={_quoted(entry.owner)}, color=gray]"
            yield f"handle{entry.id} -> handle{entry.owner_id}"
        for need in filter(drawn.__contains__, entry.needs):
            yield f"handle{entry.id} -> handle{need} [style=dashed]"


_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def _quoted(*rows: str) -> str:
    return '"' + "\\n".join(printable(row).translate(_ESCAPES) for row in rows) + '"'


def writable(path: str) -> str:
    """Return a report's absolute path, or raise OSError. An earlier report is left as it is."""
    path = os.path.abspath(path)
    existed = os.path.lexists(path)
    with open(path, "a"):
        pass
    if not existed:
        os.remove(path)
    return path
