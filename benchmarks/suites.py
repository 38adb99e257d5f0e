"""What watching costs on seven public suites. It needs a package index, and about five minutes."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial

from tests.audit.suites import SUITES

from .comparison import Row, ratio

MUST = {"lmdb": 1.2}  # and 1.5 for the others
SECONDS = 15  # for each side of a ratio


def seconds(run, *flags: str) -> float:
    start = time.perf_counter()
    result = run(*flags)
    if result.returncode:
        raise RuntimeError(result.stdout + result.stderr)
    return time.perf_counter() - start


def measure(suites=SUITES) -> Iterator[Row]:
    for suite in suites:
        with tempfile.TemporaryDirectory() as folder:
            run = suite.install(folder)
            rounds = max(1, round(SECONDS / seconds(run)))
            # Real leaks are found and judged as ever. The baseline only spares their failures.
            flags = ["--lifeguard-baseline=known.json", "--lifeguard-update-baseline"]
            watched = partial(seconds, run, "--lifeguard-watch=all", *flags)
            value, detail = ratio(watched, partial(seconds, run), rounds)
            name = f"`--lifeguard-watch=all`, {suite.name}"
            yield Row(name, "no plugin", value, MUST.get(suite.name, 1.5), detail=detail)
