"""A seeded soak, in which features meet under Ctrl-C, fork, collection and cancellation.

    python -m tests.soak SECONDS [SEED]

Each round is a child process, so that the exit is tested too. The seed fixes what each thread and
task chooses to do, but not how they interleave.

    memory    real memory that checks each use and each free against the promises
    world     a scope, a slot, a cache and a pool, which are now and then closed or dropped
    actions   what threads and tasks do to a world
    round     one child process: its threads, its interrupts, and its end
"""
