"""`lifeguard run`: run a program under an audit, and say what it left behind."""

from __future__ import annotations

import argparse
import atexit
import gc
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ..audit._allow import Allow
from ..audit._entry import Entry
from ..audit._formats import dot, json_document, record, writable
from ..audit._recorder import Account, recorder
from ..audit._text import count, kept_list, kept_note, tree
from ..audit._verdict import judge, trial
from ..audit._watch import options
from ..audit._watch.holders import Holdings
from ..audit._watch.kind import CannotWatch
from ..audit._watch.watch import Owner, Watch
from .program import CannotRun, Program

_FORMATS: dict[str, Callable[[Sequence[Entry]], str]] = {
    ".json": lambda leaks: json_document("leaks", [record(leak) for leak in leaks]),
    ".dot": dot,
    ".gv": dot,
}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a script or module, then list what it leaked",
        description="Run a script or module as python would, then list its leaks on stderr.",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARG ...]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--ort", action="store_true", help="guard and audit every onnxruntime.InferenceSession"
    )
    parser.add_argument(
        "--report", metavar="FILE", help="also write the leaks as JSON (.json) or Graphviz (.dot)"
    )
    parser.add_argument("--strict", action="store_true", help="exit with 1 if there are leaks")
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="PATTERN",
        help="a name that may leak, or a module whose handles may; can be repeated",
    )
    parser.add_argument(
        "--watch",
        action="append",
        default=[],
        metavar="KINDS",
        help=f"also watch any of {', '.join(options.KINDS)}, or all",
    )
    parser.add_argument(
        "--track",
        action="append",
        default=[],
        metavar="pkg.Class",
        help="also list this class's instances that were never closed; can be repeated",
    )
    parser.add_argument(
        "--memory-threshold",
        default=options.THRESHOLD,
        metavar="SIZE",
        help="the least native heap that is a leak if it stays allocated (default: 4MB)",
    )
    parser.add_argument("-m", action="store_true", dest="is_module", help="run a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    try:
        return _audit(args)
    except CannotRun as error:
        _say(str(error))
        return 2


def _audit(args: argparse.Namespace) -> int:
    program = Program(args.command[args.command[:1] == ["--"] :], args.is_module)
    path = None if args.report is None else _report_path(args.report)
    if args.ort:
        try:
            from .. import ort
        except ImportError as error:
            raise CannotRun(f"--ort needs onnxruntime: {error}") from None
        ort.install()
    watch = _watch(args, program)

    account, pid, status = Account(Allow(args.allow)), os.getpid(), 0

    def conclude() -> None:
        nonlocal status
        recorder.ambient = None
        if os.getpid() != pid:  # a forked child
            return
        watched = [] if watch is None else judge(watch.conclude(account, owner=_logging()))
        leaks = judge(trial(account)) + watched
        if watch is not None and watch.let_pass:
            _say(f"let pass, as made once and kept:\n{kept_list(map(kept_note, watch.let_pass))}")
        _say(f"{count(leaks)}:\n{tree(leaks)}" if leaks else "no leaks")
        status = int(bool(leaks) and args.strict)
        if path is not None:
            try:
                with open(path, "w", encoding="utf-8") as file:
                    file.write(_FORMATS[_extension(path)](leaks))
            except OSError as error:
                _say(f"cannot write the report {path!r}: {error.strerror}")
                status = 2

    # Hooks run newest first: this one after the program's, and before the one that closes all.
    atexit.register(conclude)
    recorder.ambient = account
    if watch is not None:
        watch.begin(account)
    try:
        return program.run() or status
    finally:
        atexit.unregister(conclude)


def _watch(args: argparse.Namespace, program: Program) -> Watch | None:
    try:
        watched = options.parse(args.watch, args.track, args.memory_threshold)
        if (args.watch and not watched.kinds) or (args.track and not watched.tracked):
            raise ValueError("--watch needs a kind, and --track a class")
        program.set_up()  # a tracked class may be the program's own
        watch = Watch(watched) if watched else None
    except (ValueError, CannotWatch) as error:
        raise CannotRun(str(error)) from None
    for blind_spot in watch.blind_spots if watch else ():
        _say(blind_spot)
    return watch


def _logging() -> Owner:
    """`logging` closes its handlers at exit, but only after the verdict."""
    handlers = [each for each in gc.get_objects() if issubclass(type(each), logging.Handler)]
    held, nobody = Holdings(handlers, deepest=5), Account(Allow())
    return lambda kind, thing: nobody if (kind, thing) in held else None


def _extension(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _report_path(path: str) -> str:
    if _extension(path) not in _FORMATS:
        raise CannotRun(f"the report {path!r} must end in one of {', '.join(_FORMATS)}")
    try:
        return writable(path)
    except OSError as error:
        raise CannotRun(f"cannot write the report {path!r}: {error.strerror}") from None


def _say(message: str) -> None:
    """Write after the program's output, on the stderr that it was started with."""
    with suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
    if sys.__stderr__ is not None:
        with suppress(OSError, ValueError):
            print(f"lifeguard: {message}", file=sys.__stderr__, flush=True)
