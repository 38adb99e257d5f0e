"""Naming a key, which may be a whole model, or have a `repr` that fails or spans lines."""

import reprlib

_LONGEST = 200


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = _LONGEST

    def repr_bytes(self, key: bytes, level: int) -> str:
        return repr(key[:40]) + "..." * (len(key) > 40)


def label_of(key: object) -> str:
    try:
        text = _Brief().repr(key)
    except Exception:  # reprlib goes by the name of a type, and an int can have too many digits
        text = object.__repr__(key)
    return printable(text[: 2 * _LONGEST])


def printable(text: str) -> str:
    """Escape whatever could break a line of a log, or control a terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
