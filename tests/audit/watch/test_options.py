import sys

import psutil
import pytest

from lifeguard import LifeguardError
from lifeguard.audit import no_leaks
from lifeguard.audit._watch import fds, native_threads
from lifeguard.audit._watch.options import KINDS, parse


def test_kinds_as_people_type_them():
    assert parse(["Threads, fds,", "fds maps"]).kinds == ("fds", "threads", "maps")
    assert parse(["all"]).kinds == KINDS


@pytest.mark.parametrize(
    ("text", "size"), [(7, 7), ("2MB", 2e6), ("1.5 m", 1.5e6), ("64KiB", 65536), ("1_000", 1000)]
)
def test_sizes(text, size):
    assert parse(threshold=text).threshold == size


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"watch": "fds"}, TypeError, "must be a list"),
        ({"watch": ["files"]}, ValueError, "the kinds are fds, threads"),
        ({"track": dict}, TypeError, "must be a list"),
        ({"track": [3]}, TypeError, "a class or its name"),
        ({"memory_threshold": 0}, ValueError, "positive size"),
        ({"memory_threshold": "1,5MB"}, ValueError, "positive size"),
    ],
)
def test_bad_arguments(options, error, text):
    with pytest.raises(error, match=text):
        no_leaks(**options)


@pytest.mark.parametrize("kind", ["children", "memory"])
def test_a_missing_psutil_is_named(monkeypatch, kind):
    monkeypatch.setitem(sys.modules, "psutil", None)
    with no_leaks(watch=["fds", "threads", "maps"] if sys.platform == "linux" else ["threads"]):
        pass
    with pytest.raises(LifeguardError, match="pip install 'psutil"), no_leaks(watch=[kind]):
        pass


def test_what_a_platform_cannot_watch_does_not_pass_in_silence(monkeypatch):
    monkeypatch.setattr(fds, "_FOLDER", "")
    monkeypatch.delattr(psutil, "heap_info")
    monkeypatch.setattr(native_threads, "can_list", lambda: False)
    for kind in "fds", "memory":
        with pytest.raises(LifeguardError, match=f"{kind} cannot be"), no_leaks(watch=[kind]):
            pass
    with pytest.warns(RuntimeWarning, match="C code"), no_leaks(watch=["threads"]):
        pass
