"""Finding the memory that a run of tests loses a little at a time.

Each test's step is what it added to the heap that was never freed. A healthy run has many, since
libraries fill their tables on first use, but those steps fall off fast: a few are large, and most
are tiny. A leak makes steps of one size again and again. So the few largest are set aside, and the
measure is the largest product of a size and the number of other tests that kept at least as much.
"""

from collections import defaultdict
from dataclasses import dataclass

_ONE_TIME = 5  # steps
_SMALLEST = 256  # of a step, as a part of the threshold; pytest's own records are smaller


@dataclass(slots=True)
class Step:
    test: str
    size: int


class Growth:
    def __init__(self, threshold: int) -> None:
        self._threshold = threshold
        self._steps: list[Step] = []  # one for each test
        self._unfreed: list[Step] = []

    def add(self, test: str, size: int) -> None:
        step = Step(test, max(size, 0))
        self._steps.append(step)
        if size > 0:
            self._unfreed.append(step)
        else:
            self.free(-size)

    def free(self, size: int) -> None:
        """Take it from a large step of about that size, and then from the latest steps."""
        if size >= self._threshold // 2:
            alike = [step for step in self._unfreed if size / 2 < step.size < size * 1.1]
            if alike:
                size -= _take(alike[-1], size)
        while size > 0 and self._unfreed:
            size -= _take(self._unfreed[-1], size)
            if not self._unfreed[-1].size:
                self._unfreed.pop()

    def large(self) -> list[Step]:
        """Steps that reach the threshold alone. A wider fixture might have freed them."""
        return [step for step in self._unfreed if step.size >= self._threshold]

    def small(self) -> list[Step]:
        """The other steps that count, largest first."""
        steps = [step for step in self._unfreed if self._counts(step)]
        return sorted(steps, key=lambda step: -step.size)

    def recurring(self) -> list[Step]:
        """The steps of a leak, largest first, or none."""
        filled = self._levelled_off()
        steps = [step for step in self.small() if _group(step.test) not in filled]
        products = [(n - _ONE_TIME) * step.size for n, step in enumerate(steps, 1)]
        if max(products, default=0) < self._threshold:
            return []
        return steps[: products.index(max(products)) + 1]

    def _counts(self, step: Step) -> bool:
        return self._threshold / _SMALLEST <= step.size < self._threshold

    def _levelled_off(self) -> set[str]:
        """The groups whose last quarter of tests kept next to nothing: they filled a cache."""
        groups = defaultdict(list)
        for step in self._steps:
            groups[_group(step.test)].append(step.size)
        return {
            group
            for group, sizes in groups.items()
            if len(sizes) >= 8 and sum(sizes[-(len(sizes) // 4) :]) < sum(sizes) / 40
        }


def _take(step: Step, size: int) -> int:
    taken = min(step.size, size)
    step.size -= taken
    return taken


def _group(test: str) -> str:
    """A parametrized test's function, or any other test's file."""
    return test.partition("[")[0] if test.endswith("]") else test.partition("::")[0]
