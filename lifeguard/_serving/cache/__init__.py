"""A cache of resources under a budget. Each module imports only from those below it.

    cache     the public class, and the hit
    miss      a caller's wait for anything else
    stats     what `stats()` returns
    table     the one lock, and each step in an entry's life
    room      the budget, and the queue for it
    victims   which entries to evict; `policy` guesses which key will be needed last
    entry     one version of a key: its handles, its load and its leases
    outcome   closing what a load returned, and keeping what it raised
    failure   a key whose load has failed
    jobs      the threads on which `size`, `load` and destructors run
    settings  the arguments; `keys` names a key in messages

Callers never take the lock. A caller may be an event loop, a signal handler or a finalizer, and may
meet Ctrl-C on any line. So it only reads the tables, and posts an event for what it wants changed.
The events are handled under the lock, by the thread that goes on to do the work which they lead to.
"""

from .cache import Cache

__all__ = ["Cache"]
