"""The standard library's private names that a watch needs."""

import importlib._bootstrap
import threading
import warnings
from collections.abc import Callable
from typing import Any, cast

DummyThread: type[threading.Thread] = threading._DummyThread
FORK_EXEC = ("_posixsubprocess", "fork_exec")  # how multiprocessing starts a new interpreter


def around_imports(before: Callable[[str], object], after: Callable[[str], object]) -> None:
    """Call these with the name of each module that is loaded, adding no frame to its import."""
    bootstrap = vars(importlib._bootstrap)
    base: Any = bootstrap["_ModuleLockManager"]

    class Manager(base):  # type: ignore[misc]
        def __enter__(self) -> None:
            before(self._name)
            try:
                super().__enter__()
            except BaseException:
                after(self._name)
                raise

        def __exit__(self, *details: object) -> None:
            try:
                super().__exit__(*details)
            finally:
                after(self._name)

    bootstrap["_ModuleLockManager"] = Manager


def intercept_warnings(is_taken: Callable[[warnings.WarningMessage], bool]) -> None:
    """Offer each warning that passes the filters. Unlike `showwarning`, this gets its source."""
    show = vars(warnings)["_showwarnmsg"]
    vars(warnings)["_showwarnmsg"] = lambda message: is_taken(message) or show(message)


def warning_filters() -> list[Any]:
    """The list in force, which from Python 3.14 may belong to the context."""
    return cast(list[Any], getattr(warnings, "_get_filters", lambda: warnings.filters)())


def warning_recorder() -> object:
    """Something that each `catch_warnings(record=True)` changes."""
    if getattr(warnings, "_use_context", False):
        return vars(warnings)["_get_context"]()
    return vars(warnings)["_showwarnmsg_impl"]
