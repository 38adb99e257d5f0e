"""Native heap that stays allocated.

The allocator says how much is in use, but not whose it is, so memory has no line. An account leaks
what the heap grew by while it was charged, less what has been freed since. Amounts below the
threshold are what caches and tables are made of. Those go to `growth.py`, to see if they recur.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from ..._platform.stdlib import shrink_interned_strings
from .._recorder import Account
from .._text import size_text
from .heap import Heap
from .kind import Kind, Thing
from .options import Options

NAME = "native heap"


class Memory(Kind):
    name = "memory"

    def __init__(self, options: Options) -> None:
        self._threshold = options.threshold
        self._heap = Heap(self._threshold // 16)
        self._grown: Counter[Account] = Counter()
        self._latest: Account | None = None
        # One account may free what another made, so each is also held to the growth of them all.
        self._total = 0
        self._total_before: dict[Account, int] = {}
        self._on_trial: Sequence[Account] | None = None
        self._left = 0  # by those on trial together
        self._found_inside = 0  # by a watch inside this one, since the last look
        self.unreported = 0  # what verdicts have let pass, for whoever sums it to take

    def look(self, account: Account | None) -> None:
        growth = self._heap.growth(must_read=self._on_trial is not None) - self._found_inside
        self._found_inside = 0
        if self._on_trial is not None:
            self._left += growth
        elif account is not None:
            self._total_before.setdefault(account, self._total)
            self._grown[account] += growth
            self._latest = account
        elif growth > 0:  # an import's, or the test runner's
            return
        elif self._latest is not None:
            self._grown[self._latest] += growth
        else:
            self.unreported += growth
        self._total += growth

    def begin_judging(self, accounts: Sequence[Account], excused: int) -> None:
        self._on_trial = [account for account in accounts if account in self._total_before]
        self._left = sum(self._grown[account] for account in self._on_trial) - excused
        self._total -= excused

    def end_judging(self) -> None:
        accounts = self._on_trial or ()
        if self._left < 0 or not any(each.allow.matches(NAME, (), self.name) for each in accounts):
            self.unreported += self._left
        for account in accounts:
            del self._grown[account], self._total_before[account]
        self._on_trial = self._latest = None

    def things(self) -> Iterable[Thing]:
        found, left = [], self._left
        for account in self._on_trial or ():
            size = min(self._grown[account], left, self._total - self._total_before[account])
            if size >= self._threshold:
                found.append(Thing((account, size), NAME, None, size_text(size)))
                found[-1].charge(account)
                left -= size
        return found

    def examine(self, thing: Thing) -> None:
        shrink_interned_strings(thing.key[1])

    def forget(self, thing: Thing) -> None:
        account, size = thing.key
        if account in self._total_before:
            self._total -= size
            self._grown[account] -= size
            self._left -= size
        else:
            self._found_inside += size

    def transfer(self, thing: Thing, giver: Account, taker: Account) -> None:
        """It is no longer a suspect, and so it is among the unreported."""
        self._grown[giver] -= thing.key[1]
