"""A handle on objects that live in other processes.

    the owner                                     |  for each worker
    stand-in ─ call ─ line ─ keeper (a thread) ───┼─ warden (not on Windows)
                 └────────── link ────────────────┼───── worker: factory(), and its children

A caller talks to the worker itself, since a thread in between would double the cost of a call. But
Ctrl-C can strike a caller anywhere, so a caller only ever *gives up*, which is one flag. All that
takes several steps is left to the worker's keeper: starting, stopping, killing and restarting.

    entry       `isolate` and `usage`. It imports the rest on first use.
    stand_in    what users hold; `stream` is a generator on one
    call        one call, from its lease to its answer
    pool        the workers of one handle; `line` is who waits for them
    keeper      a worker's life; `report` words its death, and `meter` measures its memory
    link        messages in shared memory; `values` pickles them
    worker      the worker's side, which `boot` starts; `methods` tells what its object has
    system      processes, wake-ups and shared memory, for POSIX and for Windows
"""
