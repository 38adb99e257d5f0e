"""A cache of resources under a budget. Lifetimes go through lifeguard's public names only.

    cache.py     what callers do: hits, waits, evict and close
    entry.py     one version of a key: its handles, its load and its leases
    keeper.py    the one thread that decides what loads and what leaves
    deadlock.py  which waits can never end
    policy.py    which entry will be needed last
    wait.py      one caller's wait, and who the caller is
    stats.py     what `stats()` returns

There is no lock. A caller may be a finalizer or a signal handler, and may meet Ctrl-C on any line,
so it makes only changes that are whole in one step, and then wakes the keeper. The keeper acts on
what it finds, never on why it was woken, so a wake that is lost or repeated costs only time.
"""

from .cache import Cache

__all__ = ["Cache"]
