"""Entries as an ownership tree, for people."""

import linecache
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, get_args

from ._entry import HANDLES, Entry, Kind
from ._stack import Line, is_users

LABELS: dict[str, str] = {kind: kind for kind in get_args(Kind)}
LABELS |= {"closed": "closed but not destroyed", "dropped": "dropped unclosed"}
_LISTED = 4  # names or holders in one heading
_CALLERS = 3
_DEEPEST = 32  # levels of indentation; a long chain of owners would otherwise take quadratic space


def count(leaks: Sequence[Entry]) -> str:
    """A closed handle is listed as the victim of a leak, and is not one."""
    number = sum(leak.kind != "closed" for leak in leaks)
    return f"{number} leak{'' if number == 1 else 's'}"


def size_text(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size:,} bytes"


def size_in(detail: str) -> float:
    """The bytes in a detail that begins with a `size_text`."""
    number, unit = detail.replace(",", "").split()[:2]
    return float(number) * (1e6 if unit == "MB" else 1)


def tree(entries: Sequence[Entry], *, grouped: bool = True) -> str:
    """Children and leases go under their handle. Siblings from one line make one item."""
    handles = {entry.id for entry in entries if entry.kind in HANDLES}
    under: defaultdict[int | None, list[Entry]] = defaultdict(list)
    for entry in entries:
        parent = entry.id if entry.kind == "lease" else entry.owner_id
        under[parent if parent in handles else None].append(entry)

    def groups(siblings: Iterable[Entry], depth: int) -> list[tuple[list[Entry], int]]:
        found = defaultdict(list)
        for entry in siblings:
            found[(entry.kind, entry.where, entry.detail) if grouped else id(entry)].append(entry)
        return [(group, depth) for group in reversed(found.values())]

    text = []
    pending = groups(under[None], 0)
    while pending:
        group, depth = pending.pop()
        indent = "    " * min(depth, _DEEPEST)
        text.append(f"{indent}- {_heading(group, is_root=not depth)}")
        text += [f"{indent}  {printable(line)}" for line in _trail(group)]
        if group[0].kind in HANDLES:
            pending += groups((child for entry in group for child in under[entry.id]), depth + 1)
    return "\n".join(text)


class KeptNote(NamedTuple):
    """Something that was let pass as made once and kept."""

    maker: str
    kind: str
    name: str
    place: str


def kept_note(entry: Entry) -> KeptNote:
    maker = entry.stack[0].module.partition(".")[0] if entry.stack else "C code"
    if entry.kind == "memory":
        return KeptNote("the run", entry.kind, entry.detail, "")
    return KeptNote(maker, entry.kind, repr(entry.name), str(entry.where or ""))


def kept_list(notes: Iterable[KeptNote]) -> str:
    """One line for each maker and kind, however often a pool was replaced."""
    groups = defaultdict(list)
    for note in notes:
        groups[note.maker, note.kind].append(note)
    rows = []
    for (maker, kind), group in sorted(groups.items()):
        place = f", first at {group[0].place}" if group[0].place else ""
        rows.append(f"{maker} kept {kind} ({len(group)}): {_some(n.name for n in group)}{place}")
    return "\n".join(map(printable, rows))


def _heading(group: list[Entry], is_root: bool) -> str:
    names = (repr(entry.name) for entry in group)
    size = f" ({len(group)})" if len(group) > 1 else ""
    heading = f"{LABELS[group[0].kind]}{size}: {_some(names)}"
    if group[0].detail:
        heading += f", {printable(group[0].detail)}"
    if is_root and (owners := [repr(entry.owner) for entry in group if entry.owner is not None]):
        heading += f", owned by {_some(owners)}"
    if holders := [holder for entry in group for holder in entry.held_by]:
        heading += f", held by {_some(holders)}"
    return heading


def _some(texts: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(texts))
    more = f" and {len(distinct) - _LISTED} more" if len(distinct) > _LISTED else ""
    return ", ".join(distinct[:_LISTED]) + more


def _trail(group: list[Entry]) -> Iterator[str]:
    """The user's line, and as much of the stack around it as the whole group has in common."""
    where = group[0].where
    if where is None:
        return
    yield f"at {_with_source(where)}"
    stacks = {entry.stack for entry in group}
    if len(innermost := {stack[0] for stack in stacks} - {where}) == 1:
        line = innermost.pop()
        yield f"through {line.module}:{line.line} in {line.function}"
    callers = [_callers(stack) for stack in stacks]
    for lines in zip(*callers, strict=False):
        if len(distinct := sorted(set(lines), key=lambda line: (line.file, line.line))) > 1:
            yield f"called from {_some(map(str, distinct))}"
            break
        yield f"called from {_with_source(lines[0])}"


def _callers(stack: Sequence[Line]) -> list[Line]:
    """The nearest few, and then the test's own line, or else the outermost."""
    callers = list(filter(is_users, stack))[1:]
    further = callers[_CALLERS:]
    tests = [line for line in further if line.function.startswith("test")]
    return callers[:_CALLERS] + (tests or further)[-1:]


def _with_source(line: Line) -> str:
    source = linecache.getline(line.file, line.line).strip()
    return f"{line}: {source}" if source else str(line)


def printable(text: str) -> str:
    """Write line breaks, terminal escapes and lone surrogates as Python would."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
