"""A cache of resources under a budget. Lifetimes go through lifeguard's public names only.

    cache.py     the public class: hits, evict and close
    miss.py      how a caller waits for everything else
    wait.py      what it tells the keeper
    keeper.py    the one thread that decides what loads and what leaves
    entry.py     one version of a key: its handles, its load and its leases
    ledger.py    who holds each lease
    victims.py   which entries to evict, given which are busy
    policy.py    which key will be needed last
    deadlock.py  which waits can never end
    settings.py  the arguments
    stats.py     what `stats()` returns

There is no lock. A caller may be a finalizer or a signal handler, and may meet Ctrl-C on any line,
so it makes only changes that are whole in one step, and then wakes the keeper. The keeper acts on
what it finds, never on why it was woken, so a wake that is lost or repeated costs only time.
"""

from .cache import Cache

__all__ = ["Cache"]
