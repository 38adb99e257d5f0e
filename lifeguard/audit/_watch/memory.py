"""Native heap that stays allocated, by the allocator's own statistics.

An account leaks the lesser of two amounts: how much the heap grew while its own code ran, and how
much larger it is at the verdict. So the test runner's records do not count, nor what is freed late.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import NamedTuple

from ..._platform.stdlib import get_ident
from .._recorder import Account, Origin
from .._stack import Stack
from .heap_tracer import HeapTracer, Site, Step, size_of
from .kind import Kind, Thing, import_psutil, not_here
from .options import Options


@dataclass
class Ledger:
    steps: list[Step] = field(default_factory=list)
    net: int = 0  # the change in the heap while the account was charged
    grown: int = 0  # and while its own code ran


class Growth(NamedTuple):
    account: Account
    size: int
    level: int  # of the heap, with it
    site: Site | None


class Memory(Kind):
    name = "memory"

    def __init__(self, options: Options) -> None:
        psutil = import_psutil(self.name)
        if not hasattr(psutil, "heap_info"):  # musl has no statistics
            raise not_here(self.name)
        self._heap_info = psutil.heap_info
        self._threshold = options.threshold
        self._ledgers: defaultdict[Account, Ledger] = defaultdict(Ledger)
        self._level = self._in_use()
        self._tracer: HeapTracer | None = None  # while the account's own code runs
        self._thread = 0  # the one that is traced
        self._on_trial: list[Account] = []
        self._clean_level = 0  # what the heap would be if those on trial had left nothing
        self._excused = 0

    def _in_use(self) -> int:
        heap = self._heap_info()
        return int(heap.heap_used + heap.mmap_used)

    def look(self, account: Account | None) -> None:
        before, self._level = self._level, self._in_use()
        if account is not None:
            ledger = self._ledgers[account]
            ledger.net += self._level - before
            if self._tracer is not None:
                ledger.grown += self._level - before

    def run(self, account: Account | None, frame: FrameType | None = None) -> None:
        if self._tracer is not None:
            self._tracer.end(self._level)
        self._tracer, self._thread = None, get_ident()
        if account is not None:
            steps = self._ledgers[account].steps
            self._tracer = HeapTracer(steps, self._in_use, self._threshold // 64, frame)
            self._tracer.resume(self._level)

    def importing(self, has_begun: bool) -> None:
        if self._tracer is not None and self._thread == get_ident():
            (self._tracer.pause if has_begun else self._tracer.resume)(self._in_use())

    def begin_judging(self, accounts: Sequence[Account], excused: int) -> None:
        self._on_trial = [account for account in accounts if account in self._ledgers]
        net = sum(self._ledgers[account].net for account in self._on_trial)
        self._clean_level, self._excused = self._level - net + excused, excused

    def end_judging(self) -> None:
        for account in self._on_trial:
            del self._ledgers[account]
        # What they freed beyond their own may have been made by an account that is still open.
        surplus = max(self._clean_level - self._excused - self._level, 0)
        for ledger in self._ledgers.values() if surplus > self._threshold // 64 else ():
            ledger.net -= surplus
        self._on_trial = []

    def things(self) -> Iterable[Thing]:
        left = self._level - self._clean_level
        if left <= self._threshold:
            return ()
        return [thing for account in self._on_trial for thing in self._left_by(account, left)]

    def _left_by(self, account: Account, left: int) -> Iterator[Thing]:
        """One thing for each place that kept more than the threshold, and one for the rest."""
        ledger = self._ledgers[account]
        left = min(left, ledger.grown)
        sites = _kept(ledger.steps).most_common()
        while sites and (size := min(left, sites[0][1])) > self._threshold:
            stack, library = site = sites.pop(0)[0]
            yield self._thing(Growth(account, size, self._level, site), stack, library)
            left -= size
        if left > self._threshold:
            stack = sites[0][0].stack if sites and 2 * sites[0][1] > left else ()
            yield self._thing(Growth(account, left, self._level, None), stack, None)

    def _thing(self, growth: Growth, stack: Stack, library: CodeType | None) -> Thing:
        size = f"{growth.size / 1e6:,.1f} MB" if growth.size >= 1e6 else f"{growth.size:,} bytes"
        thing = Thing(growth, "native heap", None, size, library)
        thing.origin = Origin(stack, (growth.account,), None)
        return thing

    def forget(self, thing: Thing) -> None:
        growth: Growth = thing.key
        if (ledger := self._ledgers.get(growth.account)) is None:  # an inner watch's
            self._level += growth.size
            return
        self._clean_level += growth.size
        ledger.grown -= growth.size
        if growth.site is not None:
            ledger.steps[:] = [s for s in ledger.steps if s.site != growth.site]

    def transfer(self, thing: Thing, giver: Account, taker: Account) -> None:
        self.forget(thing)
        ledger = self._ledgers[taker]
        ledger.net += thing.key.size
        ledger.grown += thing.key.size
        ledger.steps.append(Step(thing.key.size, Site(thing.origin.stack, None)))
        if taker in self._on_trial:
            self._clean_level -= thing.key.size

    def stands_for(self, value: object, thing: Thing) -> bool:
        return bool(abs(size_of(value) - thing.key.size) < thing.key.size / 16)

    def is_present(self, thing: Thing) -> bool:
        """Judged by the heap having stayed about as large as the thing made it."""
        return bool(self._clean_level > thing.key.level - thing.key.size / 2)

    def stop(self) -> None:
        self.run(None)


def _kept(steps: list[Step]) -> Counter[Site]:
    """The growth at each place, with each free taken from the step that is nearest in size."""
    sizes: list[int] = []
    for step in steps:
        sizes.append(max(step.size, 0))
        freed = -step.size
        while freed > 0 and any(sizes):
            index = min((abs(size - freed), -i) for i, size in enumerate(sizes) if size)[1]
            taken = min(freed, sizes[-index])
            sizes[-index] -= taken
            freed -= taken
    kept: Counter[Site] = Counter()
    for step, size in zip(steps, sizes, strict=True):
        kept[step.site] += size
    return kept
