"""Making handles to leak, and catching the verdict."""

import contextlib
import linecache

import pytest

from lifeguard import Handle
from lifeguard.audit import LeakError, no_leaks


def free(value):
    pass


def handle(name, **options):
    return Handle(1, free, name=name, **options)


@contextlib.contextmanager
def finds(*expected, **options):
    """Require that the block leaks exactly these, each as "kind name"."""
    with pytest.raises(LeakError) as caught, no_leaks(**options):
        yield caught
    assert summary(caught.value.leaks) == list(expected)


def summary(entries):
    return [f"{entry.kind} {entry.name}" for entry in entries]


def source(line):
    return linecache.getline(line.file, line.line).strip()
