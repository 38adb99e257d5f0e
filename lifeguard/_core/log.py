"""The `lifeguard` logger: where errors go that have no caller to be raised in."""

import logging
from collections import deque
from contextlib import ExitStack, suppress
from typing import Any

from .background import spawn
from .collector import in_collector

_logger = logging.getLogger("lifeguard")
backlog: deque[tuple[str, BaseException | None]] = deque()


def log(message: str, error: BaseException | None = None) -> None:
    """Log an error. The collector leaves that to another thread if it could block."""
    with ExitStack() as locks:
        if not in_collector() or _seize_logging(locks):
            _logger.error("%s", message, exc_info=error)
            return
    backlog.append((message, error))
    spawn(flush)


def flush() -> None:
    with suppress(IndexError):
        while True:
            message, error = backlog.popleft()
            _logger.error("%s", message, exc_info=error)


def _seize_logging(held: ExitStack) -> bool:
    """Take every lock that logging will need, if they are all known and free."""
    locks: list[Any] = [vars(logging)["_lock"]]
    logger: logging.Logger | None = _logger
    handlers = list(filter(None, [logging.lastResort]))
    while logger is not None:
        handlers += logger.handlers
        logger = logger.parent if logger.propagate else None
    if not all(isinstance(h, logging.StreamHandler | logging.NullHandler) for h in handlers):
        return False
    for lock in dict.fromkeys(locks + [handler.lock for handler in handlers if handler.lock]):
        if lock._is_owned() or not lock.acquire(blocking=False):
            return False
        held.callback(lock.release)
    return True
