"""The `lifeguard` command.

Each subcommand is a module with `add_parser(subparsers)`, whose parser sets `func(args) -> int`.
"""

import argparse
from collections.abc import Sequence

from . import drill, run


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lifeguard",
        description="Check that native resources are closed, and closed safely.",
        allow_abbrev=False,
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    drill.add_parser(subparsers)
    run.add_parser(subparsers)
    args = parser.parse_args(argv)
    status: int = args.func(args)
    return status
