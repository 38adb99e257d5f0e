"""The thread that decides what loads and what leaves.

It alone adds to `charged`, and only what fits, which is why the budget holds. It runs no `size`,
`load` or destructor: each of those gets a thread. It starts when woken, and ends when it has had
nothing to do for a moment.

An entry moves along these tables, each a dict in order of arrival:

    line ──▶ charged ───────────────────────────────▶ destroyed
             loading ──▶ serving ──▶ leaving
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from contextvars import Context
from functools import partial
from math import inf, ulp
from queue import Empty
from time import monotonic
from typing import Any, Literal, TypeAlias

from ..._core.handle import Handle, HandleLike
from ..._core.log import log
from ..._errors import BusyError, ClosedError
from ..._platform.stdlib import SimpleQueue, get_ident
from ..._platform.threads import threads
from .deadlock import find_deadlock, fits_beside, pinned_by
from .entry import Entry
from .ledger import Ledger
from .policy import Policy, Usage
from .settings import Settings, Size, plain
from .stats import Count
from .victims import choose
from .wait import Wait, working_for

_LOOK = 0.05  # seconds between looks, while callers wait, for what wakes nobody: an owner's close
_MOST_USES = 4096  # kept between two misses; older ones would have faded anyway
_LINGER = 0.2  # seconds for which the thread stays with nothing to do

Reason: TypeAlias = Literal["room", "idle", "evict", "replaced"]


class Keeper:
    def __init__(self, settings: Settings, name: str, owner: HandleLike | None) -> None:
        self.settings = settings
        self.handle: Handle[Any] = Handle(name, None, name=name, owner=owner, warn=False)
        self.entrances = Handle(self, Keeper._finish, name=name, owner=self.handle, warn=False)
        self.is_drained = False
        self.closers: set[object] = set()  # who will close `handle`, to hear of destructors' errors
        self.explained_at = -inf  # a stall's log line speaks for all who were waiting then
        # A hit only notes its key, unless that is a repeat. The policy is told before it decides.
        self.uses: deque[Usage] = deque(maxlen=_MOST_USES)
        self.last_use: Usage | None = None
        self._policy = Policy()
        self.ledger = Ledger()
        self.hits, self.misses, self.loads, self.evictions = Count(), Count(), Count(), Count()

        # Callers read these. They change only the waits, `_arrivals` and `leaving`.
        self.waits: dict[Wait, None] = {}
        self.line: dict[Entry, None] = {}
        self.charged: dict[Entry, None] = {}
        self.serving: dict[Hashable, Entry] = {}
        self.leaving: dict[Entry, tuple[Reason]] = {}

        self._arrivals: deque[Wait] = deque()
        self._loading: dict[Entry, None] = {}
        self._newest: dict[Hashable, Entry] = {}  # of those in line or loading
        self._swapping: list[Entry] = []  # loaded, with reloads still to answer
        self._retiring: set[Entry] = set()  # leaving, and given to a thread
        self._probed: set[Entry] = set()
        self._used: Size = 0
        self._next_expiry = inf
        self._wakes = SimpleQueue()
        self._thread: dict[None, tuple[int]] = {}  # whose turn it is

    # For any thread.

    def check_open(self) -> None:
        if self.entrances.closed:
            self.entrances.lease().release()  # its refusal ends a daemon thread silently at exit
            raise ClosedError(f"{self.handle.name!r} is closed")

    def ask(self, wait: Wait) -> None:
        if self._thread.get(None) == (get_ident(),):
            raise BusyError(f"a finalizer on the cache's own thread cannot wait for {wait.label}")
        self.waits[wait] = None
        self._arrivals.append(wait)
        self.wake()

    def withdraw(self, wait: Wait) -> None:
        wait.is_over = True
        self.waits.pop(wait, None)
        if wait.entry is not None:
            wait.entry.waits.pop(wait, None)
        self.wake()

    def dismiss(self, entry: Entry, reason: Reason) -> bool:
        """Give an entry no more hits. False if that has been done."""
        if entry.is_leaving:
            return False
        is_first = self.leaving.setdefault(entry, mine := (reason,)) is mine
        entry.is_leaving = True
        if is_first and reason != "replaced":
            self.evictions.add()
        return is_first

    def wake(self) -> None:
        self._wakes.put(None)
        if self._thread:
            return
        if self.entrances.closed:
            self._wake_waits()
        elif not threads.start(self._run):
            Context().run(self._run, may_sleep=False)

    def _wake_waits(self) -> None:
        for wait in self.waits.copy():
            wait.wake()

    def _finish(self) -> None:
        """Every entry is closed. What may be left is loads."""
        self.is_drained = True
        self.wake()
        if not (self.closers or self.handle.closed):
            self.handle.close(cancel=False, wait=False)

    # The thread.

    def _run(self, may_sleep: bool = True) -> None:
        # A waker adds its wake and then looks for a thread. A thread gives up its turn and then
        # looks for a wake. So one of the two sees the other.
        me = (get_ident(),)
        while not self._wakes.empty() and self._thread.setdefault(None, me) is me:
            try:
                self._take_turn(may_sleep)
            finally:
                self._thread.clear()
                if self.entrances.closed:
                    self._wake_waits()

    def _take_turn(self, may_sleep: bool) -> None:
        while True:
            while not self._wakes.empty():
                self._wakes.get()
            if self.entrances.closed:
                return
            self._step()
            if not may_sleep:
                return
            pause = _LOOK if self.waits or self.line else self._next_expiry - monotonic()
            try:
                self._wakes.get(timeout=_LINGER if pause == inf else max(0, min(pause, 3600)))
            except Empty:
                if pause == inf:
                    return

    def _step(self) -> None:
        for wait in self.waits.copy():
            if wait.loop is not None and wait.loop.is_closed():  # its task will never run again
                self.withdraw(wait)
        for entry in [each for each in self._loading if each.is_loaded or each.error is not None]:
            self._finish_load(entry)
        while self._arrivals:
            wait = self._arrivals.popleft()
            self._note_hits()
            try:
                self._assign(wait)
            except Exception as error:  # from the key's own __hash__ or __eq__
                wait.answer(error)
        if monotonic() >= self._next_expiry:
            self._expire()
        self._see_off()
        self._serve_line()
        self._answer_reloads()

    def _note_hits(self) -> None:
        for _ in range(len(self.uses)):
            self._policy.use(self.uses.popleft())

    def _assign(self, wait: Wait) -> None:
        current, entry = self._current(wait.key), self._newest.get(wait.key)
        if current is not None and not wait.is_reload:
            entry = current
        # A reload shares no load that has begun, which may have read what has since changed.
        elif entry is None or (wait.is_reload and entry in self._loading):
            entry = self._enqueue(wait, entry or current)
        elif wait.is_reload and self.settings.has_functions and wait.loader is not entry:
            entry = self._measure_again(wait, entry)
        elif not wait.is_reload and entry.replaces in self._loading:
            entry = entry.replaces
        assert entry is not None
        _attach(wait, entry)
        if not wait.is_reload:
            self.last_use = None
            self._policy.use(entry.usage)
        if entry is current:
            wait.answer()

    def _current(self, key: Hashable) -> Entry | None:
        entry = self.serving.get(key)
        if entry is not None and entry.given.closed:  # by its user, or by an owner of its own
            self.dismiss(entry, "replaced")
        return None if entry is None or entry.is_leaving else entry

    def _enqueue(self, wait: Wait, old: Entry | None) -> Entry:
        known = old or self.serving.get(wait.key)
        usage = self._policy.recall(wait.key) if known is None else known.usage
        entry = self._newest[wait.key] = Entry(wait.key, wait.label, usage, self.ledger, self.wake)
        entry.replaces, self.line[entry] = old, None
        if self.settings.has_functions:
            self._start(self._measure, entry)
        else:
            self._measure(entry)
        return entry

    def _measure_again(self, wait: Wait, stale: Entry) -> Entry:
        """A new entry for one in line, whose size may be that of what has since changed."""
        del self.line[stale]
        entry = self._enqueue(wait, stale.replaces)
        entry.usage = stale.usage
        for other in stale.waits.copy():
            _attach(other, entry)
        return entry

    def _start(self, work: Callable[[Entry], None], entry: Entry) -> None:
        def run() -> None:
            working_for.set(entry)
            try:
                work(entry)
            except BaseException as error:
                entry.error = error
            self.wake()

        _aside(run, f"lifeguard load of {entry.label}")

    def _measure(self, entry: Entry) -> None:
        entry.idle_limit = self.settings.idle(entry.key, entry.label)
        entry.size = self.settings.size(entry.key, entry.label)
        entry.is_sized = True

    def _load(self, entry: Entry) -> None:
        entry.load(self.settings.load, self.handle, self.entrances)

    def _finish_load(self, entry: Entry) -> None:
        del self._loading[entry]
        if entry.error is not None:
            self.dismiss(entry, "replaced")
            return self._drop(entry, entry.error)
        if self._newest.get(entry.key) is entry:
            del self._newest[entry.key]
        entry.replaces = old = self.serving.get(entry.key)
        self.serving[entry.key] = entry
        entry.has_opened = True
        if old is not None:
            self.dismiss(old, "replaced")
        for wait in entry.owed:
            wait.answer()
        self._swapping.append(entry)
        if entry.idle_limit != inf:
            self._next_expiry = min(self._next_expiry, monotonic() + entry.idle_limit / 4)

    def _answer_reloads(self) -> None:
        """A reload returns once the old version is destroyed, unless that has to wait."""
        for entry in self._swapping[:]:
            if (old := entry.replaces) is None or old.is_retired or old.owed:
                self._swapping.remove(entry)
                entry.replaces = None
                for wait in entry.waits.copy():
                    if wait.is_reload:
                        wait.answer()

    def _drop(self, entry: Entry, error: BaseException | None) -> None:
        """Forget an entry that has failed, or that nobody wants."""
        self.line.pop(entry, None)
        if self._newest.get(entry.key) is entry:
            del self._newest[entry.key]
            if entry.replaces is not None and entry.replaces in self._loading:
                self._newest[entry.key] = entry.replaces
            elif entry.key not in self.serving:
                self._policy.remember(entry.key, entry.usage, len(self.serving))
        for wait in (waits := entry.waits.copy()):
            wait.answer(error)
        if error is not None and not waits and not self.entrances.closed:
            message = f"the load of {entry.label} failed after its callers had stopped waiting"
            _aside(partial(log, message, error))

    def _expire(self) -> None:
        soonest = inf
        self.ledger.look()
        for entry in list(self.serving.values()):
            if (limit := entry.idle_limit) != inf and not entry.is_leaving:
                idle = entry.idle_time()
                if idle > limit and not any(new.replaces is entry for new in self._loading):
                    self.dismiss(entry, "idle")
                else:  # sooner than it is due, to notice leases that ended without being dropped
                    soonest = min(soonest, max(_LOOK / 5, min(limit - idle, limit / 4)))
        self._next_expiry = monotonic() + soonest

    def _see_off(self) -> None:
        """Retire what has been dismissed, and take back the room of what is destroyed."""
        for entry in self.leaving.copy():
            entry.is_leaving = True
            if self.serving.get(entry.key) is entry:
                del self.serving[entry.key]
                if entry.key not in self._newest:
                    self._policy.remember(entry.key, entry.usage, len(self.serving))
            if entry.is_destroyed:
                del self.leaving[entry]
                self._retiring.discard(entry)
                entry.is_retired, entry.replaces = True, None
                if entry in self.charged:
                    del self.charged[entry]
                    self._used -= entry.size
            elif not entry.is_loaded:
                entry.expected_until = 0
            elif entry not in self._retiring and not entry.owed:
                self._retiring.add(entry)
                _aside(entry.retire)
            elif entry.was_interrupted:
                _aside(entry.close_contents)

    # Room.

    def _serve_line(self) -> None:
        """Start the loads that fit, in order of arrival, and make room for those that do not."""
        for entry in list(self.line):
            if entry.replaces not in self._loading:
                entry.replaces = self._current(entry.key)
            if entry.error is not None or (entry.is_sized and self._is_too_large(entry)):
                self._drop(entry, entry.error)
        line = [e for e in self.line if e.is_sized and e.replaces not in self._loading]
        while line and line[0].size <= self.settings.budget - self._used:
            self._begin_load(line.pop(0))
        is_short = False
        if line or any(wait.loader for wait in self.waits.copy()):
            is_short = self._make_room(line, self._break_deadlocks())
        self._probed = {
            entry
            for entry in self._probed
            if not entry.is_leaving and (is_short or not entry.end_probe())
        }

    def _is_too_large(self, entry: Entry) -> bool:
        budget, old = self.settings.budget, entry.replaces
        if old is None and entry.size <= budget:
            return False
        subject = f"{entry.label} has size {plain(entry.size)}"
        if entry.size > budget:
            entry.error = ValueError(f"{subject}, which is over the budget of {plain(budget)}")
        elif old is not None and not fits_beside(entry, set(), budget):
            entry.error = ValueError(
                f"{subject}, and the version to be replaced has {plain(old.size)}. A reload needs "
                f"room for both, and the budget is {plain(budget)}; evict() it instead"
            )
        return entry.error is not None

    def _begin_load(self, entry: Entry) -> None:
        self._used += entry.size
        self.charged[entry] = self._loading[entry] = None
        del self.line[entry]
        self.loads.add()
        self._start(self._load, entry)

    def _break_deadlocks(self) -> set[Entry]:
        """Fail the waits that can never end. Returns the entries that the other waits pin."""
        waits = [wait for wait in self.waits.copy() if wait.entry and not wait.is_answered]
        pinned = pinned_by(waits, self.charged, self.ledger)
        while (found := find_deadlock(pinned, self.charged, self.settings.budget)) is not None:
            wait, error = found
            del pinned[wait]
            assert wait.entry is not None
            wait.entry.waits.pop(wait, None)
            wait.answer(error)
        return set[Entry]().union(*pinned.values())

    def _make_room(self, line: list[Entry], pinned: set[Entry]) -> bool:
        """True if a load is left waiting for busy entries."""
        now, budget = monotonic(), self.settings.budget
        free = spare = budget - self._used  # now, and once what is expected to leave has left
        kept: set[Entry] = set()
        for entry in self.leaving.copy():
            if entry in self.charged and entry not in pinned:
                if now < entry.expected_until:
                    spare += entry.size
                elif entry.is_kept:  # perhaps for good
                    kept.add(entry)

        # A load that is short of room holds up those behind it, or small ones could starve it. But
        # not if it cannot fit whatever is evicted: it may be waiting for one of their callers.
        is_short = False
        for entry in line:
            if is_short and entry.size and entry.waits:
                continue
            is_next = not (is_short and entry.size) and fits_beside(entry, pinned | kept, budget)
            is_behind_shares = kept and not is_next and fits_beside(entry, pinned, budget)
            if is_behind_shares and entry.waits and spare == free:
                spare += self._evict_a_sharer(kept, {entry.replaces, *pinned})
            if is_next and entry.size > max(0, spare):
                spare += self._evict(entry.size - spare, {entry.replaces, *pinned})
            if not entry.waits and (not is_next or entry.size > spare):
                self._drop(entry, None)
            elif is_next:
                if entry.size <= free:
                    self._begin_load(entry)
                is_short = is_short or entry.size > spare
                free, spare = max(0, free - entry.size), spare - entry.size
        return is_short

    def _evict_a_sharer(self, kept: set[Entry], spared: set[Entry | None]) -> Size:
        """The share that keeps a closed entry may belong to any entry from before that close."""
        closed_by = max(entry.expected_until for entry in kept)
        spared.update(entry for entry in self.serving.values() if entry.asked_at > closed_by)
        return self._evict(ulp(0), spared)

    def _evict(self, shortfall: Size | float, spared: set[Entry | None]) -> Size:
        """Dismiss entries of at least this size in all, or else none. Returns their size."""
        spared.update(entry.replaces for entry in self._loading)
        entries = [e for e in self.serving.values() if e.size and not (e.is_leaving or e in spared)]
        self._note_hits()
        victims, busy = choose(entries, shortfall, self._policy)
        for entry in busy:
            entry.probe()
            self._probed.add(entry)
        for entry in victims:
            self.dismiss(entry, "room")
            self._wakes.put(None)
        return sum(entry.size for entry in victims)


def _attach(wait: Wait, entry: Entry) -> None:
    wait.entry, entry.waits[wait] = entry, None
    if wait.is_over:  # and `withdraw` may have come too early to find it there
        entry.waits.pop(wait, None)


def _aside(work: Callable[[], object], name: str = "lifeguard cache") -> None:
    """Call `work` in an empty context, on a thread of its own if one can be started."""

    def run() -> None:
        Context().run(work)

    if not threads.start(run):
        run()
