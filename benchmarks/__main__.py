"""Prints every figure as a Markdown table. The exit status is 1 if a `must` was missed."""

import argparse
import importlib
import platform
import sys

import lifeguard

AREAS = ["core", "calls", "cache", "session", "runtime", "wrapping", "isolation", "plugin"]
ON_REQUEST = ["serving", "suites", "threads"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "areas", nargs="*", metavar="AREA", help=f"any of {', '.join(AREAS + ON_REQUEST)}"
    )
    areas = parser.parse_args().areas or AREAS
    if unknown := set(areas) - {*AREAS, *ON_REQUEST}:
        parser.error(f"no such area: {', '.join(sorted(unknown))}")

    gate = "C" if lifeguard.ACCELERATED else "Python"
    print(f"CPython {platform.python_version()}, {platform.machine()}, {gate} gate\n")
    print("| measure | against | result | must | aim | verdict | detail |")
    print("| --- " * 7 + "|")
    missed = False
    for area in areas:
        for row in importlib.import_module(f"benchmarks.{area}").measure():
            result = f"{row.value:.2f}" if row.value < 100 else f"{row.value:.0f}"
            sign = "at least " if row.at_least else ""
            bounds = [
                "" if bound is None else f"{sign}{bound:.3g}{row.unit}"
                for bound in (row.must, row.aim)
            ]
            cells = [row.measure, row.against, result + row.unit, *bounds, row.verdict, row.detail]
            print(f"| {' | '.join(cells)} |", flush=True)
            missed |= row.verdict == "MISSED"
    return missed


if __name__ == "__main__":
    sys.exit(main())
