"""The drill from start to finish: check the model, run the trials, print the table."""

import argparse
import dataclasses
import importlib.util
import os
import sys
import tempfile
import time

from . import builds, report, system
from .hazards import HAZARDS, Hazard
from .plan import BUILTIN_MODEL, Plan
from .progress import Progress
from .trial import Outcome, play

_FAILED = 1
_CANNOT_RUN = 2
_INTERRUPTED = 130


class _CannotRun(Exception):
    pass


def run(args: argparse.Namespace) -> int:
    try:
        if conflict := builds.conflict():
            print(f"lifeguard drill: warning: {conflict}", file=sys.stderr)
        _check_requirements(args.model)
        # Windows cannot delete a file that some process which a trial started still has open.
        scratch = tempfile.TemporaryDirectory(prefix="lifeguard-drill-", ignore_cleanup_errors=True)
        with scratch as folder:
            plan = Plan(
                model=BUILTIN_MODEL if args.model is None else args.model,
                dimensions=dict(args.dim),
                inputs=args.inputs,
                provider=args.provider,
                provider_options=dict(args.provider_option),
                folder=folder,
            )
            hazards = [each for each in HAZARDS if not args.only or each.name in args.only]
            return 0 if _drill(plan, hazards, args.trials) else _FAILED
    except _CannotRun as error:
        print(f"lifeguard drill: {error}", file=sys.stderr)
        return _CANNOT_RUN
    except KeyboardInterrupt:
        print("lifeguard drill: interrupted", file=sys.stderr)
        return _INTERRUPTED


def _check_requirements(model: str | None) -> None:
    for package in "onnxruntime", "numpy":
        if importlib.util.find_spec(package) is None:
            raise _CannotRun(
                f'{package} is not installed; in lifeguard\'s folder, run: pip install ".[ort]"'
                " (for an accelerator, install its build, such as onnxruntime-gpu, instead)"
            )
    if model is not None and not os.path.isfile(model):
        problem = "not a file" if os.path.exists(model) else "no such file"
        raise _CannotRun(f"cannot load {model}: {problem}")


def _drill(plan: Plan, hazards: list[Hazard], trials: int) -> bool:
    started = time.monotonic()
    with Progress("trying the model", 1) as progress:
        [baseline] = play(plan, progress, "baseline.measure")
    if baseline.verdict != "clean":
        if "verdict" in baseline.facts:
            raise _CannotRun(baseline.detail)
        raise _CannotRun(f"the model fails in a stock session, with no hazard: {baseline.detail}")
    facts = baseline.facts
    plan = dataclasses.replace(
        plan, load_seconds=facts["load_seconds"], run_seconds=facts["run_seconds"]
    )
    print(report.heading(plan, facts, trials), end="\n\n", flush=True)

    rows = []
    for number, hazard in enumerate(hazards, 1):
        with Progress(f"[{number}/{len(hazards)}] {hazard.title}", trials) as progress:
            rows.append(_try(hazard, plan, trials, progress))
    with Progress("cancel latency", 1) as progress:
        [cancel] = play(plan, progress, "cancel.measure")
    results = report.Results(rows, cancel)
    Progress.make_room()
    print(report.findings(results, time.monotonic() - started))
    return results.passed


def _try(hazard: Hazard, plan: Plan, trials: int, progress: Progress) -> report.Row:
    if reason := system.lacks(hazard.name):
        skipped = Outcome("skipped", reason, {})
        return report.Row(hazard, [skipped], [skipped])
    row = report.Row(hazard, [], [])
    for index in range(trials):
        # Spread over the first half of a run, as a run's length varies.
        trial = dataclasses.replace(plan, phase=(index + 0.5) / trials / 2)
        unguarded, guarded = play(
            trial, progress, f"{hazard.name}.unguarded", f"{hazard.name}.guarded"
        )
        row.unguarded.append(unguarded)
        row.guarded.append(guarded)
        if guarded.verdict == "skipped":
            break
        progress.advance()
    return row
