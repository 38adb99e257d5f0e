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

    def matches(self, name: str, stack: Stack) -> bool:
        """Whether a pattern matches the name, or a module that made the thing."""
        if not self.patterns:
            return False
        texts = {name, *makers(stack)}
        return any(
            text == pattern or fnmatchcase(text, pattern)  # a name may have brackets of its own
            for pattern in self.patterns
            for text in texts
        )
