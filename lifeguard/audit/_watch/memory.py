"""Native heap that stays allocated, by the allocator's own statistics.

An account leaks the lesser of two amounts: how much the heap grew while its own code ran, and how
much larger it is at the verdict. So the test runner's records do not count, nor what is freed late.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import NamedTuple

from ..._stdlib import get_ident
from .._recorder import Account, Origin
from .._stack import Stack
from .heap_tracer import HeapTracer, Step, size_of
from .kind import Kind, Thing, import_psutil, not_here
from .options import Options


@dataclass
class Ledger:
    tracer: HeapTracer
    net: int = 0  # the change in the heap while the account was charged
    grown: int = 0  # and while its own code ran


class Growth(NamedTuple):
    account: Account
    size: int
    level: int  # of the heap, with it
    site: tuple[Stack, CodeType | None] | None


class Memory(Kind):
    name = "memory"

    def __init__(self, options: Options) -> None:
        psutil = import_psutil(self.name)
        if not hasattr(psutil, "heap_info"):  # musl has no statistics
            raise not_here(self.name)
        self._heap_info = psutil.heap_info
        self._threshold = options.threshold
        self._ledgers: dict[Account, Ledger] = {}
        self._level = self._in_use()
        self._running: Ledger | None = None
        self._thread = 0  # the one that is traced
        self._on_trial: list[Account] = []
        self._clean_level = 0  # what the heap would be if those on trial had left nothing
        self._excused = 0

    def _in_use(self) -> int:
        heap = self._heap_info()
        return int(heap.heap_used + heap.mmap_used)

    def _ledger(self, account: Account) -> Ledger:
        if account not in self._ledgers:
            self._ledgers[account] = Ledger(HeapTracer(self._in_use, self._threshold // 64))
        return self._ledgers[account]

    def look(self, account: Account | None) -> None:
        before, self._level = self._level, self._in_use()
        if account is not None:
            ledger = self._ledger(account)
            ledger.net += self._level - before
            if self._running is not None:
                ledger.grown += self._level - before

    def run(self, account: Account | None, frame: FrameType | None = None) -> None:
        if self._running is not None and self._thread == get_ident():
            self._running.tracer.end()
        self._running = None if account is None else self._ledger(account)
        if self._running is not None:
            self._thread = get_ident()
            self._running.tracer.start(frame)

    def importing(self, has_begun: bool) -> None:
        if self._running is not None and self._thread == get_ident():
            (self._running.tracer.pause if has_begun else self._running.tracer.resume)()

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
        sites = _kept(ledger.tracer.steps).most_common()
        while sites and (size := min(left, sites[0][1])) > self._threshold:
            stack, library = site = sites.pop(0)[0]
            yield self._thing(Growth(account, size, self._level, site), stack, library)
            left -= size
        if left > self._threshold:
            stack = sites[0][0][0] if sites and 2 * sites[0][1] > left else ()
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
            ledger.tracer.steps[:] = [s for s in ledger.tracer.steps if s[1:] != growth.site]

    def transfer(self, thing: Thing, giver: Account, taker: Account) -> None:
        self.forget(thing)
        ledger = self._ledger(taker)
        ledger.net += thing.key.size
        ledger.grown += thing.key.size
        ledger.tracer.steps.append(Step(thing.key.size, thing.origin.stack, None))
        if taker in self._on_trial:
            self._clean_level -= thing.key.size

    def stands_for(self, value: object, thing: Thing) -> bool:
        return bool(abs(size_of(value) - thing.key.size) < thing.key.size / 16)

    def is_present(self, thing: Thing) -> bool:
        """Judged by the heap having stayed about as large as the thing made it."""
        return bool(self._clean_level > thing.key.level - thing.key.size / 2)

    def stop(self) -> None:
        self.run(None)


def _kept(steps: list[Step]) -> Counter[tuple[Stack, CodeType | None]]:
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
    kept: Counter[tuple[Stack, CodeType | None]] = Counter()
    for step, size in zip(steps, sizes, strict=True):
        kept[step.stack, step.library] += size
    return kept
