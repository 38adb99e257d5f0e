"""Which entry to evict: the one whose next use, judged from its past ones, is furthest off.

LRU assumes that the key used last will come back first. In a rotation the opposite is true, and one
key too many makes every request a miss. So each key's gaps between uses are tracked:

- If they are steady, the key is expected one gap after its last use.
- If they vary, having waited brings its turn no nearer. It is judged by its rate of use, in which
  each use counts for less as it ages.
- A key that was used only once goes first, so a scan displaces nothing of worth.

Where favourites change faster than rates can be learnt, LRU is the better guide. Whenever the two
would evict different keys, that is a trial, lost by the one whose key is used first. Winning makes
the memory of uses longer, losing makes it shorter, and while LRU is ahead the policy follows it.

Time is counted in changes of key, so neither the rate of requests nor a burst on one key matters.
Nothing here knows of threads.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from math import exp

_WEIGHT = 0.25  # of the newest gap in the means
_STEADY = 0.25  # the most that steady gaps differ from their mean, as a part of it
_MEMORY, _MOST_STRETCH = 4.3, 16  # per entry at a score of 0, and its factor at a score of 1
_TRIAL_WEIGHT = 0.03  # of the newest trial in the score
_MOST_TRIALS = 32  # undecided ones
_REMEMBERED_PER_ENTRY, _LEAST_REMEMBERED = 4, 256


class Usage:
    """The past uses of one key."""

    __slots__ = ("count", "gap", "last", "spread")

    def __init__(self) -> None:
        self.last = 0  # 0 until the first use
        self.count = 0.0  # of its uses, as they had faded by the last
        self.gap = 0.0  # the mean; 0 until the second use
        self.spread = 0.0  # the mean difference from that


class Policy:
    def __init__(self) -> None:
        self._now = 1
        self._memory = 8 * _MEMORY  # the time in which a use fades by a factor of e
        self._trials: dict[tuple[Usage, Usage], int] = {}  # our choice and LRU's, and when
        self._score = 0.0  # from -1 to 1; below 0 while LRU is winning
        # By hash, so that no key is kept alive. Keys that collide only share an estimate.
        self._absent: OrderedDict[int, Usage] = OrderedDict()

    def use(self, usage: Usage) -> None:
        last = usage.last
        if last == self._now:
            return
        usage.last = self._now = now = self._now + 1
        gap = now - last
        usage.count = usage.count * exp(-gap / self._memory) + 1
        if usage.gap:
            error = gap - usage.gap
            usage.gap += _WEIGHT * error
            usage.spread += _WEIGHT * (abs(error) - usage.spread)
        elif last:
            usage.gap = gap

    def rank(self, usages: Iterable[Usage]) -> list[Usage]:
        """These in the order in which to evict them."""
        self._decide_trials()
        by_age = sorted(usages, key=lambda usage: usage.last)
        self._memory = max(1, len(by_age)) * _MEMORY * _MOST_STRETCH**self._score
        by_distance = sorted(by_age, key=self._distance, reverse=True)
        if by_age and by_distance[0] is not by_age[0]:
            self._trials.setdefault((by_distance[0], by_age[0]), self._now)
        return by_distance if self._score >= 0 else by_age

    def _decide_trials(self) -> None:
        undecided = []
        for (ours, lrus), began in self._trials.items():
            if used := [usage for usage in (ours, lrus) if usage.last > began]:
                has_won = min(used, key=lambda usage: usage.last) is lrus
                self._score += _TRIAL_WEIGHT * ((1 if has_won else -1) - self._score)
            else:
                undecided.append(((ours, lrus), began))
        self._trials = dict(undecided[-_MOST_TRIALS:])

    def _distance(self, usage: Usage) -> tuple[bool, float]:
        age, gap = self._now - usage.last, usage.gap
        if not gap:
            return True, age
        if usage.spread <= _STEADY * gap and age <= gap + 2 * usage.spread:
            return False, gap - age
        return False, self._memory * exp(min(age / self._memory, 100)) / usage.count

    def recall(self, key: Hashable) -> Usage:
        """The usage of a key that is coming into the cache."""
        return self._absent.pop(hash(key), None) or Usage()

    def remember(self, key: Hashable, usage: Usage, entries: int) -> None:
        """Keep the usage of a key that has left a cache of so many entries, for a while."""
        self._absent[hash(key)] = usage
        while len(self._absent) > max(_LEAST_REMEMBERED, _REMEMBERED_PER_ENTRY * entries):
            self._absent.popitem(last=False)
