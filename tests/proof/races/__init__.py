"""The races that the scheduler explores.

Each makes its handles, yields the functions to run at once, and then checks or tidies what is left.
The ledger checks the rest: every resource is destroyed exactly once, and never early. Threads are
numbered as they are made, so those that lifeguard starts during the set-up come first.
"""

import importlib
import pkgutil

from .parts import RACES

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["RACES"]
