"""`lifeguard drill`: provoke each hazard without and with lifeguard, and count what goes wrong.

The command's own process loads no native library. `command` starts a child for every trial
(`trial`), the child plays one side of one scenario (`child`, `scenarios`), and `report` prints the
outcomes. This module only parses arguments, so that the other commands do not pay for the rest.
"""

import argparse
from typing import Any

from .hazards import HAZARDS

__all__ = ["add_parser"]


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "drill",
        help="provoke native crashes, without and with lifeguard",
        description="Provoke each hazard in child processes, without and with lifeguard, and "
        "count the crashes and hangs.",
        epilog="The exit status is 0 if every guarded trial was clean, 1 if one was not, and 2 if "
        "the drill could not run.",
    )
    parser.add_argument(
        "model", nargs="?", metavar="MODEL.onnx", help="default: a small built-in model"
    )
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument(
        "--dim",
        action="append",
        type=_dimension,
        default=[],
        metavar="NAME=N",
        help="the size of a symbolic dimension, or of one axis as INPUT:AXIS=N; repeatable "
        "(default: the first of a few usual sizes that the model runs on)",
    )
    inputs.add_argument(
        "--inputs", metavar="FILE.npz", help="arrays to feed, by name, in place of made-up ones"
    )
    parser.add_argument(
        "--provider",
        default="CPUExecutionProvider",
        metavar="NAME",
        help="the execution provider (default: %(default)s)",
    )
    parser.add_argument(
        "--provider-option",
        action="append",
        type=_pair,
        default=[],
        metavar="KEY=VALUE",
        help="an option of that provider; repeatable",
    )
    parser.add_argument(
        "--trials",
        type=_count,
        default=5,
        metavar="N",
        help="trials of each side of each hazard (default: %(default)s)",
    )
    parser.add_argument(
        "--only",
        action="append",
        choices=[hazard.name for hazard in HAZARDS],
        help="drill just this hazard; repeatable",
    )
    parser.set_defaults(func=_run)


def _run(args: argparse.Namespace) -> int:
    from .command import run

    return run(args)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    return key, value


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"expected NAME=N, not {text!r}")
    return name, _count(size)
