"""Runs one kind of check in this process: `python -m tests.proof --help`.

Lifeguard is imported late, since exploring needs it compiled in another way.
"""

import argparse
import gc
import math
import os
import sys
from functools import partial

from .failure import Failure, in_fork


def explore(options):
    from .exploration import Exploration
    from .races import RACES

    def explore_one(name):
        found = Exploration(
            name, options.preemptions, options.detours, every_step=options.every_step
        )
        return f"{found.schedules} schedules, {len(found.outcomes)} outcomes"

    return {name: partial(explore_one, name) for name in options.names or RACES}


def replay(options):
    from .exploration import replay

    return {options.race: partial(replay, options.race, options.schedule)}


def inject(options):
    from .injection import INTRUDERS, OPERATIONS, at_every_line

    def inject_one(names, intruder):
        places = at_every_line(
            names, intruder, frames=options.frames, within=options.within, then_exit=options.exit
        )
        return f"{places} places"

    intruders = ["interrupt"] if options.exit else options.intruder or INTRUDERS
    names = options.names or list(OPERATIONS)
    if options.frames:
        return {each: partial(inject_one, names, each) for each in intruders}
    return {f"{n} {each}": partial(inject_one, [n], each) for n in names for each in intruders}


def recurse(options):
    from .injection import OPERATIONS, on_every_short_stack

    def recurse_one(name):
        return f"{on_every_short_stack([name])} depths"

    return {name: partial(recurse_one, name) for name in options.names or OPERATIONS}


def machine(options):
    from .machine import run

    shrink = options.shrink
    return {"machine": lambda: f"{run(options.examples, options.seed, shrink=shrink)} examples"}


def soak(options):
    from .soak import run

    return {"soak": lambda: f"{run(options.seconds, options.seed)} operations"}


def leaks(options):
    from .leaks import EXERCISES, check

    return {name: partial(check, name) for name in options.names or EXERCISES}


def _parse():
    parser = argparse.ArgumentParser("python -m tests.proof")
    commands = parser.add_subparsers(required=True)

    def command(function, description):
        sub = commands.add_parser(function.__name__, help=description)
        sub.add_argument("--break", dest="broken", metavar="RULE", help="one of mutants.py")
        sub.set_defaults(command=function)
        return sub.add_argument

    add = command(explore, "try every schedule of the races in races/")
    add("names", nargs="*", metavar="RACE")
    add("--preemptions", type=int, default=2)
    add("--detours", type=int, default=math.inf, help="see exploration.py; no limit by default")
    add("--every-step", action="store_true", help="also where it cannot matter")
    add = command(replay, "run one schedule, and print each thread's lines")
    add("race")
    add("schedule")
    add = command(inject, "break in on each line of the operations in operations.py")
    add("names", nargs="*", metavar="OPERATION")
    add("--intruder", action="append", help="one of injection.py; all by default")
    add("--exit", action="store_true", help="interrupt, and leave the rest to the exit")
    add("--within", default="", metavar="FOLDER", help="only the lines in this one, such as _gate")
    add("--frames", type=int, help="try each line once for each stack of this many frames")
    add = command(recurse, "run the same operations with each amount of stack that is too little")
    add("names", nargs="*", metavar="OPERATION")
    add = command(machine, "compare random histories with a model")
    add("--examples", type=int, default=200)
    add("--shrink", action="store_true", help="take the time to shorten a history that fails")
    add("--seed", type=int, default=0)
    add = command(soak, "run random operations on real threads")
    add("--seconds", type=float, default=60)
    add("--seed", type=int, default=0)
    add = command(leaks, "repeat the exercises in leaks.py, and count references")
    add("names", nargs="*", metavar="EXERCISE")
    return parser.parse_args()


def _cpu_time():
    times = os.times()
    return times.children_user + times.children_system


def main():
    options = _parse()
    if options.command in (explore, replay):
        from .watching import import_watched

        import_watched()
    from .ledger import record_log
    from .mutants import MUTANTS

    record_log()
    if options.broken:
        MUTANTS[options.broken]()
    checks = options.command(options)
    gc.collect()
    gc.freeze()  # later passes are quick
    if options.command not in (machine, soak):
        gc.disable()
    failed = False
    for name, check in checks.items():
        try:
            before, result = _cpu_time(), in_fork(check)
            print(f"ok {name}: {result}, {_cpu_time() - before:.1f} s of CPU", flush=True)
        except Failure as failure:
            failed = True
            print(f"FAILED {name}: {failure}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
