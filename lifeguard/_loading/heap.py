"""Giving a model's memory back to the system, unless the process is about to end anyway."""

from lifeguard import exiting
from lifeguard._platform import heap


class Footprint(heap.Footprint):
    def give_back(self, *, wait: bool = True) -> None:
        if not exiting():
            super().give_back(wait=wait)
