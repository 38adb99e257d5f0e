"""The races that the scheduler explores.

Each makes its handles, yields the functions to run at once, and then checks or tidies what is left.
The ledger checks the rest: every resource is destroyed exactly once, and never early.
"""

from . import cancels, closes, edges, exits, kept, locks, requests, slots
from .parts import RACES

__all__ = ["RACES", "cancels", "closes", "edges", "exits", "kept", "locks", "requests", "slots"]
