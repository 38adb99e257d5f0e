"""The drill's output, as text."""

import platform
import statistics
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import lifeguard

from . import system
from .hazards import Hazard
from .plan import BUILTIN_MODEL, Plan, dim_flags
from .trial import Outcome

_WIDTH = 80
_NO_TRIAL = ("not run", "skipped")


class Row(NamedTuple):
    hazard: Hazard
    unguarded: list[Outcome]
    guarded: list[Outcome]

    @property
    def skipped(self) -> bool:
        return self.guarded[0].verdict == "skipped"


class Results(NamedTuple):
    rows: list[Row]
    cancel: Outcome

    @property
    def guarded(self) -> list[Outcome]:
        """A guarded trial that could not be set up stays in: the baseline showed that it can."""
        return [each for row in self.rows for each in row.guarded if each.verdict != "skipped"]

    @property
    def unguarded(self) -> list[Outcome]:
        return [
            each for row in self.rows for each in row.unguarded if each.verdict not in _NO_TRIAL
        ]

    @property
    def passed(self) -> bool:
        return not _harmed([*self.guarded, self.cancel])


def heading(plan: Plan, baseline: dict[str, Any], trials: int) -> str:
    model = "built-in" if plan.model == BUILTIN_MODEL else plan.model
    model += f" (loads in {_duration(plan.load_seconds)}, runs in {_duration(plan.run_seconds)})"
    gate = "C gate" if lifeguard.ACCELERATED else "pure Python gate"
    poisoned = ", with freed memory poisoned" if system.POISON else ""
    fields = [
        ("model", model),
        *(("" if index else "inputs", each) for index, each in enumerate(baseline["inputs"])),
        ("sizes", dim_flags(baseline["sizes"])),
        ("outputs", "" if baseline["repeatable"] else "vary from run to run, so not compared"),
        ("runtime", f"onnxruntime {baseline['version']}, {plan.provider}"),
        ("guard", f"lifeguard's {gate}, on Python {platform.python_version()}"),
        ("trials", f"{trials} a side, each in its own process{poisoned}"),
    ]
    return _columns([field for field in fields if field[1]])


def findings(results: Results, seconds: float) -> str:
    rows = results.rows
    table = [("hazard", "unguarded", "with lifeguard"), *map(_cells, rows)]
    rule = tuple("-" * max(map(len, column)) for column in zip(*table, strict=True))
    sections = [
        _columns([table[0], rule, *table[1:]]),
        "\n".join(map(_note, rows)),
        _wrap(_latency(results.cancel)),
        _wrap(_conclusion(results, seconds)),
    ]
    return "\n\n".join(sections)


def _cells(row: Row) -> tuple[str, str, str]:
    if row.skipped:
        return row.hazard.title, "skipped", "skipped"
    return row.hazard.title, _tally(row.unguarded), _tally(row.guarded)


def _tally(outcomes: Sequence[Outcome]) -> str:
    """For example "5 of 5 clean", or "3 of 5 crashed, 1 hung"."""
    counts = Counter(each.verdict for each in _harmed(outcomes) or outcomes)
    (verdict, count), *others = counts.most_common()
    return ", ".join([f"{count} of {len(outcomes)} {verdict}", *(f"{n} {v}" for v, n in others)])


def _note(row: Row) -> str:
    if row.skipped:
        text = f"Skipped: {row.guarded[0].detail}."
    else:
        text = f"Unguarded: {row.hazard.unguarded}. "
        text += f"Result: {_causes(row.unguarded) or 'no harm, so no benefit is shown here'}."
        if causes := _causes(row.guarded):
            text += f" WITH LIFEGUARD: {causes}."
    return _wrap(text, f"{row.hazard.name:8}")


def _causes(outcomes: Sequence[Outcome]) -> str:
    return "; ".join(dict.fromkeys(each.detail.rstrip(".") for each in _harmed(outcomes)))


def _latency(cancel: Outcome) -> str:
    if cancel.verdict != "clean":
        return f"Cancelling a run: {cancel.verdict} ({cancel.detail})."
    latencies, stopped = cancel.facts["latencies"], cancel.facts["stopped"]
    if not latencies:
        return "Cancel latency: not measured, as runs end too soon. Try larger inputs."
    text = (
        f"Cancel latency: median {_duration(statistics.median(latencies))}, "
        f"worst {_duration(max(latencies))}, over {len(latencies)} runs."
    )
    if stopped < len(latencies):
        text += f" {len(latencies) - stopped} of them ran to the end: a kernel cannot be stopped."
    return text


def _conclusion(results: Results, seconds: float) -> str:
    guarded, unguarded = results.guarded, results.unguarded
    if not guarded and results.passed:
        return "SKIPPED: none of the chosen hazards can be drilled here."
    return (
        f"{'PASSED' if results.passed else 'FAILED'} in {seconds:.0f} s: "
        f"{_clean(guarded)} trials clean with lifeguard, {_clean(unguarded)} without."
        + ("" if results.cancel.verdict == "clean" else " Cancelling a run went wrong.")
    )


def _clean(outcomes: Sequence[Outcome]) -> str:
    return f"{len(outcomes) - len(_harmed(outcomes))} of {len(outcomes)}"


def _harmed(outcomes: Sequence[Outcome]) -> list[Outcome]:
    return [each for each in outcomes if each.verdict != "clean"]


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.0f} ms" if seconds >= 0.01 else f"{seconds * 1e3:.2g} ms"


def _columns(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=" " * len(indent),
        break_long_words=False,
    )
