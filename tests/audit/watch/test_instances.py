import asyncio
import inspect
import sqlite3
from dataclasses import dataclass

import pytest

from lifeguard import LifeguardError
from lifeguard.audit import no_leaks
from tests.audit.watch.blocks import leaks_of, told


class Client:
    def __init__(self, address="here"):
        self.address = address
        if not address:
            raise ValueError(self)

    def close(self):
        return "closed"

    disconnect = close


class Overriding(Client):
    def close(self):
        pass


@dataclass(slots=True)  # no hash, and no weak references
class Slotted:
    def close(self):
        pass


class ByNew:
    def __new__(cls, address=None):
        return super().__new__(cls)

    def close(self):
        pass


@pytest.mark.parametrize(
    ("cls", "tracked"),
    [(Client, f"{__name__}.Client"), (Overriding, Client), (Slotted, Slotted), (ByNew, ByNew)],
)
def test_only_one_that_is_alive_and_was_never_closed_leaks(cls, tracked):
    earlier = cls()
    with leaks_of(track=[tracked]) as leaks:
        closed, kept = cls(), []
        closed.close()
        kept.append(cls())
        cls()
    assert told(leaks) == [(f"{__name__}.{cls.__name__}", "kept.append(cls())")]
    assert earlier is not None


def test_the_class_works_as_before():
    with no_leaks(track=[Client, ByNew]):
        assert Client(address="there").close() == "closed"
        (by_alias := Client()).disconnect()
        ByNew("there")
        with pytest.raises(ValueError) as half_made:
            Client("")
    assert str(inspect.signature(Client)) == "(address='here')"
    assert half_made.value.args[0].address != by_alias.address


def test_closing_by_a_coroutine_or_by_another_way():
    class Session:
        closed = False

        async def aclose(self):
            pass

    with no_leaks(track=[Session]):
        awaited, flagged = Session(), Session()
        asyncio.run(awaited.aclose())
        flagged.closed = True
    assert inspect.iscoroutinefunction(Session.aclose)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("missing.Class", "No module named 'missing'"),
        ("json.Missing", "no attribute 'Missing'"),
        ("json.dumps", "not a class"),
        (dict, "no close"),
        (sqlite3.Connection, "written in C"),
    ],
)
def test_what_cannot_be_tracked_says_why(given, cause):
    with pytest.raises(LifeguardError, match=cause), no_leaks(track=[given]):
        pass
