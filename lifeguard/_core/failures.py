"""Where a destructor's error goes: to everyone who is waiting for its node, or else to the log.

A caller may stop waiting just as a destructor fails on another thread:

    failed   adds the error to the caller's list, then looks whether it is still waiting
    caller   stops waiting, then empties its list

Whichever sees the other's step empties the list, and each error can be popped only once.
"""

from collections.abc import Container
from typing import NamedTuple

from .._errors import DestroyError
from .log import log
from .node import Node


class Failure(NamedTuple):
    node: Node
    error: BaseException
    is_heard: bool  # a caller of another close is going to raise it


class PostedFailures(list[Failure]):
    """No user is on an errand's thread, so even an interrupt is for those who wait."""


# The sweeps that a caller is waiting for, with the list that each caller will read.
awaited: dict[Container[Node], list[Failure]] = {}


def failed(node: Node, error: BaseException, failures: list[Failure]) -> None:
    """`failures` is that of the sweep which ran the destructor."""
    is_posted = isinstance(failures, PostedFailures)
    others = [
        (sweep, theirs)
        for sweep, theirs in awaited.copy().items()
        if theirs is not failures and node in sweep and (is_posted or isinstance(error, Exception))
    ]
    if not is_posted:
        failures.append(Failure(node, error, is_heard=bool(others)))
    elif not others:
        _log(node, error)
    for sweep, theirs in others:
        theirs.append(Failure(node, error, is_heard=False))
        if sweep not in awaited:  # it has just stopped waiting
            log_failures(theirs)


def is_interrupted(failures: list[Failure]) -> bool:
    return any(not isinstance(failure.error, Exception) for failure in failures)


def log_failures(failures: list[Failure]) -> BaseException | None:
    """Empty the list. Returns a KeyboardInterrupt or the like, for the caller to raise."""
    interrupt = None
    while True:
        try:
            node, error, is_heard = failures.pop(0)
        except IndexError:
            return interrupt
        if not isinstance(error, Exception):
            interrupt = error
        elif not is_heard:
            _log(node, error)


def _log(node: Node, error: BaseException) -> None:
    log(f"the destructor of {node.name!r} failed", error)


def settle_failures(failures: list[Failure]) -> None:
    """For a caller that does not wait for destructors, and so is not given their errors."""
    if (interrupt := log_failures(failures)) is not None:
        raise interrupt


def raise_failures(failures: list[Failure]) -> None:
    if is_interrupted(failures):
        settle_failures(failures)
    text = "; ".join(f"{node.name!r}: {_text(error)}" for node, error, _ in failures)
    errors = [failure.error for failure in failures]
    raise DestroyError(f"failed to destroy {text}", errors) from errors[0]


def _text(error: BaseException) -> str:
    """`repr` would escape a nested close's message again, and so double it at each level."""
    return str(error) if isinstance(error, DestroyError) else repr(error)
