import argparse
import itertools
import json
import subprocess
import sys
import time
from collections import Counter

from tests import children

ROUND = 2.0  # seconds

CHILD = """
    import atexit, sys
    atexit.register(lambda: after_the_exit())  # before lifeguard's hook, and so it runs after that
    from tests.soak.round import play
    after_the_exit = play(float(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
"""


def play_round(seconds, seed, *flaws, env=None):
    """Returns what went wrong, which is empty if nothing did, and a count of what happened."""
    try:
        child = children.run(CHILD, seconds, seed, *flaws, timeout=seconds + 120, env=env)
    except subprocess.TimeoutExpired:
        return "it hung", Counter()
    if child.returncode or child.stderr or not child.stdout:
        return f"status {child.returncode}\n{child.stderr}", Counter()
    return "", Counter(json.loads(child.stdout))


def soak(seconds, seed, each=ROUND, env=None):
    """Returns what went wrong in each bad round, and the totals."""
    bad, totals, end = [], Counter(), time.monotonic() + seconds
    for number in itertools.count(seed * 3000):
        wrong, counts = play_round(each, number, env=env)
        totals += counts + Counter(rounds=1)
        if wrong:
            bad.append(f"round {number}: {wrong}")
        if time.monotonic() >= end:
            return bad, totals


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak")
    parser.add_argument("seconds", type=float)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument("--round", type=float, default=ROUND, help="the seconds in each round")
    options = parser.parse_args()
    bad, totals = soak(options.seconds, options.seed, options.round)
    print(*bad, f"{len(bad)} bad: {dict(sorted(totals.items()))}", sep="\n")
    return bool(bad)


if __name__ == "__main__":
    sys.exit(main())
