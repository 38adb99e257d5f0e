"""The `lifeguard` logger: where errors go that have no caller to be raised in."""

import logging
from collections import deque
from contextlib import ExitStack, suppress
from contextvars import copy_context
from typing import Any

from .._platform.stdlib import in_forked_child, is_held_here, logging_lock
from .._platform.threads import threads
from .collector import in_collector

_logger = logging.getLogger("lifeguard")
_backlog: deque[tuple[str, BaseException | None]] = deque()
in_forked_child(_backlog.clear)


def log(message: str, error: BaseException | None = None) -> None:
    """Log an error. The collector leaves that to another thread if it could block."""
    with ExitStack() as locks:
        if not in_collector() or _seize_logging(locks):
            # A handler may set a context variable: see `context.py`.
            copy_context().run(_logger.error, "%s", message, exc_info=error)
            return
    _backlog.append((message, error))
    threads.start(flush)  # or else the next flush, at the latest the exit's, logs it


def flush() -> None:
    with suppress(IndexError):
        while True:
            message, error = _backlog.popleft()
            _logger.error("%s", message, exc_info=error)


def _seize_logging(held: ExitStack) -> bool:
    """Take every lock that logging will need, if they are all known and free."""
    locks: list[Any] = [logging_lock()]
    logger: logging.Logger | None = _logger
    handlers = list(filter(None, [logging.lastResort]))
    while logger is not None:
        handlers += logger.handlers
        logger = logger.parent if logger.propagate else None
    if not all(isinstance(h, logging.StreamHandler | logging.NullHandler) for h in handlers):
        return False
    for lock in dict.fromkeys(locks + [handler.lock for handler in handlers if handler.lock]):
        if is_held_here(lock) or not lock.acquire(blocking=False):
            return False
        held.callback(lock.release)
    return True
