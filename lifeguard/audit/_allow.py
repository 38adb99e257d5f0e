"""The patterns that say which leaks are deliberate."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from ._stack import Stack, makers


class Allow:
    def __init__(self, patterns: Iterable[str] = ()) -> None:
        given: object = patterns
        if isinstance(given, str | bytes) or not isinstance(given, Iterable):
            raise TypeError(f"allow must be a list of patterns, such as ['cache*'], not {given!r}")
        self.patterns = tuple(patterns)
        for pattern in self.patterns:
            if not isinstance(pattern, str):
                raise TypeError(f"each pattern in allow must be a string, not {pattern!r}")
        self.everything = "*" in self.patterns

    def matches(self, name: str, stack: Stack, *kinds: str) -> bool:
        """Whether a pattern matches the name, a module that made the thing, or a watched kind."""
        if not self.patterns:
            return False
        if any(kind in self.patterns for kind in kinds):
            return True
        texts = {name, *makers(stack), *(f"{kind}:{name}" for kind in kinds)}
        return any(
            text == pattern or fnmatchcase(text, pattern)  # a name may have brackets of its own
            for pattern in self.patterns
            for text in texts
        )
