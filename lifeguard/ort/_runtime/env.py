"""OrtEnv: a library's one environment, and the thread pool that lives in it.

ONNX Runtime counts references to a single Env. Asked for a second, it returns the first and ignores
the options without a word, so the references are listed here and a conflict is refused.
"""

import ctypes
import os
import threading

from lifeguard import ForkedError

from .api import Api, held, result_of

_LOG_WARNINGS = 2


def create_env(api: Api, threads: int) -> int:
    """Return a counted reference to the Env. With `threads` 0, ONNX Runtime sizes the pool."""
    created = result_of(api.CreateThreadingOptions)
    with held(created, api.ReleaseThreadingOptions, "OrtThreadingOptions") as options:
        api.SetGlobalIntraOpNumThreads(options, threads)
        # Sessions run their nodes in sequence, so the second pool would only ever be idle.
        api.SetGlobalInterOpNumThreads(options, 1)
        env: int = result_of(
            api.CreateEnvWithGlobalThreadPools, _LOG_WARNINGS, b"lifeguard", options
        )
    return env


class Env:
    """One reference to a library's Env. It can be released whether or not `open` succeeded."""

    api: Api
    pointer: int | None = None
    threads = 0
    inherited = False

    def open(self, api: Api, threads: int | None) -> None:
        """Join the library's Env, or start it. With `threads` None, any pool will do."""
        self.api = api
        with _opening:
            for other in _references_to(api):
                threads = other._pool_for(threads)
            self.threads = threads or 0
            _references.add(self)
        self.pointer = create_env(api, self.threads)

    def _pool_for(self, threads: int | None) -> int:
        if self.inherited:
            raise ForkedError(
                "this process inherited an open Runtime through fork, without its threads, and "
                "ONNX Runtime would give a new one the same pool; make runtimes only after the "
                'fork, or start processes with "spawn"'
            )
        if threads not in (None, self.threads):
            raise ValueError(
                f"threads={threads} conflicts with threads={self.threads or None} of a Runtime "
                "that is still in use. ONNX Runtime has one pool for each library and would ignore "
                "the new size; close that runtime first, or pass threads=None to share its pool"
            )
        return self.threads

    def release(self) -> None:
        # No lock, for the collector may call this. A reference is listed for longer than it exists.
        if self.pointer is not None:
            self.api.ReleaseEnv(self.pointer)
        _references.discard(self)


_references: set[Env] = set()
_opening = threading.Lock()  # makes checking _references and adding to it one step


def _after_fork() -> None:
    global _opening
    _opening = threading.Lock()
    for env in _references:
        env.inherited = True
    if any(env.api.release < (1, 23) and env.threads != 1 for env in _references):
        _skip_inherited_exit_handlers()


def _skip_inherited_exit_handlers() -> None:
    """End this child after Python and the C exit handlers that it adds, but before the parent's.

    Old versions destroy the Env from such a handler, and crash joining threads that the fork left
    behind. Handlers run newest first, and glibc's `on_exit` passes the exit status to its own.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _references_to(api: Api) -> list[Env]:
    return [each for each in _references.copy() if each.api.address == api.address]
