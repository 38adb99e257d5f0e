"""The interface of a kind of leak."""

# ruff: noqa: B027  (empty methods are defaults)

import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from ..._errors import LifeguardError
from .._recorder import Account, Origin
from . import births
from .births import Birth
from .options import Options

Key = TypeVar("Key", bound=Hashable)


class CannotWatch(LifeguardError):
    """The platform, a missing package or the class itself rules out what was asked for."""


def not_here(kind: str) -> CannotWatch:
    return CannotWatch(f"{kind} cannot be watched on {sys.platform}; list the other kinds by name")


def import_psutil(kind: str) -> Any:
    try:
        psutil: Any = importlib.import_module("psutil")
    except ImportError:
        psutil = None
    if psutil is None or psutil.version_info < (7, 2):
        raise CannotWatch(
            f"watching {kind} needs psutil: install the [audit] extra, or pip install 'psutil>=7.2'"
        )
    return psutil


@dataclass(eq=False)
class Thing:
    """One descriptor, thread, child or the like, or an amount of memory."""

    key: Any  # what its kind knows it by
    name: str
    birth: Birth | None  # None if no hook saw it made
    detail: str = ""
    token: object = None  # what `token_of` gives for the object through which it is closed
    library: str = ""  # the native library that made it, if that may be to keep it for good
    passes: int = 1  # how many times that library may do so
    is_for_waking: bool = False  # C code makes such things for its workers
    activity: Callable[[], object] = lambda: None  # of a worker: it changes whenever that runs
    is_final: bool = False  # no waiting or collecting can clear it
    origin: Origin = field(init=False)  # who answers for it

    def charge(self, account: Account | None) -> None:
        """Charge it to those whom its birth names, or else to this account."""
        unseen = Origin((), () if account is None else (account,), None)
        self.origin = unseen if self.birth is None else self.birth.origin


class Kind(ABC):
    """Made for one watch. The constructor raises CannotWatch, or installs the kind's hooks."""

    name: ClassVar[str]  # as users ask for it
    ends_by_itself: ClassVar[bool] = False  # a worker, and so worth waiting for
    blind_spot = ""  # what part of the kind this platform cannot see

    @abstractmethod
    def __init__(self, options: Options) -> None: ...

    @abstractmethod
    def look(self, account: Account | None) -> None:
        """Forget what has gone, and charge what has come since the last look."""

    @abstractmethod
    def things(self) -> Iterable[Thing]:
        """What was there at the last look that somebody may still answer for."""

    @abstractmethod
    def forget(self, thing: Thing) -> None:
        """Never list this again. Another watch may be the one that found it."""

    # The rest is optional.

    def begin(self) -> None:
        """A test, script or block is about to begin."""

    def begin_judging(self, accounts: Sequence[Account], excused: int) -> None:
        """These have ended. The test runner keeps `excused` bytes of their output."""

    def end_judging(self) -> None:
        """They have been judged."""

    def examine(self, thing: Thing) -> None:
        """Find out about a suspect what would be too slow for every new thing."""

    def token_of(self, value: object) -> object:
        """The `token` of the thing that is closed through this object, if there is one."""
        return id(value)

    def hubs(self) -> tuple[type, ...]:
        """The classes whose instances do not answer for the things that they hold."""
        return ()

    def transfer(self, thing: Thing, giver: Account, taker: Account) -> None:
        thing.origin.accounts = tuple(taker if a is giver else a for a in thing.origin.accounts)

    def is_present(self, thing: Thing) -> bool:
        """Whether a forgotten thing was still there at the last look."""
        return True

    def stop(self) -> None:
        """The watch is over."""


Suspect: TypeAlias = tuple[Kind, Thing]


class Census(Kind, Generic[Key]):
    """A kind whose things can be listed. What is new since the last list is charged."""

    def __init__(self, options: Options) -> None:
        self._since = births.now()
        self._known = self.present()
        self._things: dict[Key, Thing] = {}

    @abstractmethod
    def present(self) -> set[Key]:
        """Runs twice in each test, so it has to be cheap."""

    @abstractmethod
    def describe(self, key: Key, since: int) -> Thing | None:
        """None if it has gone, or is nobody's. A birth before `since` is of some other thing."""

    def look(self, account: Account | None) -> None:
        since, known = self._since, self._known
        self._since, self._known = births.now(), self.present()
        if self._known == known:
            return
        for key in known - self._known:
            self._things.pop(key, None)
        for key in self._known - known:
            if (thing := self.describe(key, since)) is not None:
                thing.charge(account)
                self._things[key] = thing

    def things(self) -> Iterable[Thing]:
        return list(self._things.values())

    def forget(self, thing: Thing) -> None:
        self._things.pop(thing.key, None)
        if not thing.is_final:
            self._known = self._known | {thing.key}

    def is_present(self, thing: Thing) -> bool:
        return thing.key in self._known
