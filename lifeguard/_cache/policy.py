"""Which entry to evict: the one whose next use, judged from its past ones, is furthest off.

LRU assumes that the key used last will come back first. In a rotation the opposite is true, and one
key too many makes every request a miss. So each key's gaps between uses are tracked:

- If they are steady, the key is expected one gap after its last use.
- If they vary, having waited brings its turn no nearer. It is expected one mean gap from now, and
  the gap that is still open counts once it is the longer, so a former favourite fades.
- A key that was used only once goes first, so a scan displaces nothing of worth.

Time is counted in changes of key, so neither the rate of requests nor a burst on one key matters.
Nothing here knows of threads. Two calls of `use` that overlap can at worst blur an estimate.
"""

from collections import OrderedDict
from collections.abc import Hashable

_WEIGHT = 0.25  # of the newest gap in the means
_STEADY = 0.25  # the most that steady gaps differ from their mean, as a part of it
_REMEMBERED_PER_ENTRY, _LEAST_REMEMBERED = 4, 256


class Usage:
    """The past uses of one key."""

    __slots__ = ("gap", "last", "spread")

    def __init__(self) -> None:
        self.last = 0  # 0 until the first use
        self.gap = 0.0  # the mean; 0 until the second use
        self.spread = 0.0  # the mean difference from that


class Policy:
    def __init__(self) -> None:
        self._now = 1
        # By hash, so that no key is kept alive. Keys that collide only share an estimate.
        self._absent: OrderedDict[int, Usage] = OrderedDict()

    def use(self, usage: Usage) -> None:
        last = usage.last
        if last == self._now:
            return
        usage.last = self._now = now = self._now + 1
        if usage.gap:
            error = now - last - usage.gap
            usage.gap += _WEIGHT * error
            usage.spread += _WEIGHT * (abs(error) - usage.spread)
        elif last:
            usage.gap = now - last

    def distance(self, usage: Usage) -> tuple[bool, float]:
        """A sort key: the greater, the better to evict."""
        age, gap = self._now - usage.last, usage.gap
        if not gap:
            return True, age
        if usage.spread <= _STEADY * gap and age <= gap + 2 * usage.spread:
            return False, gap - age
        return False, max(gap, age)

    def recall(self, key: Hashable) -> Usage:
        """The usage of a key that is coming into the cache."""
        return self._absent.pop(hash(key), None) or Usage()

    def remember(self, key: Hashable, usage: Usage, entries: int) -> None:
        """Keep the usage of a key that has left a cache of so many entries, for a while."""
        self._absent[hash(key)] = usage
        while len(self._absent) > max(_LEAST_REMEMBERED, _REMEMBERED_PER_ENTRY * entries):
            self._absent.popitem(last=False)
