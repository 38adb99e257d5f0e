"""One session's handle on its engine, which a forked child replaces with a handle of its own."""

import contextlib
import pickle
import weakref
from typing import Any, Literal, Self, TypeAlias

from lifeguard import ClosedError, Handle, Lock

from .engine import StockEngine
from .recipe import Recipe

AfterFork: TypeAlias = Literal["reload", "reuse", "invalidate"]

_renewing = Lock()  # protects _renewed, and the replacement of an inherited handle
# For each inherited engine, the references that have moved on from it. Sessions that shared a model
# in the parent share one in the child.
_renewed: weakref.WeakKeyDictionary[StockEngine, weakref.WeakSet["Reference"]]
_renewed = weakref.WeakKeyDictionary()


class Reference:
    __module__ = "lifeguard.ort._reference"  # its name in pickles

    def __init__(self, handle: Handle[StockEngine], engine: StockEngine, after_fork: AfterFork):
        self.handle = handle
        self.engine = engine  # to read what is known about the model, without a lease
        self.after_fork = after_fork

    @classmethod
    def open(cls, engine: StockEngine, after_fork: AfterFork, owner: Any = None) -> Self:
        return cls(_guard(engine, engine.name, after_fork, owner), engine, after_fork)

    def share(self, owner: Any, name: str | None) -> Self:
        handle = self.current().share(owner=owner, name=name)
        return type(self)(handle, self.engine, self.after_fork)

    def current(self) -> Handle[StockEngine]:
        if self.handle.closed and self.after_fork == "reload":  # as an inherited one is
            with _renewing:
                if self.handle.forked:
                    self._renew()
        return self.handle

    def __getstate__(self) -> dict[str, Any]:
        handle = self.current()
        recipe = self.engine.recipe
        if handle.closed:
            raise ClosedError(f"cannot pickle {handle.name!r}: it is closed")
        if recipe is None:
            raise pickle.PicklingError(f"cannot pickle {handle.name!r}: it is from a model package")
        return recipe.dump(handle.name) | {
            "name": handle.name,
            "after_fork": self.after_fork,
            "fallback": self.engine.fallback,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The model loads on first use. A scheduler that only passes the session on need not have
        # it, and a failure reaches the caller instead of killing a pool's worker.
        recipe = Recipe.restore(state)
        self.engine = StockEngine(state["name"], recipe)
        self.engine.fallback = state["fallback"]
        self.after_fork = state["after_fork"]
        self.handle = _guard(self.engine, self.engine.name, self.after_fork, None)

    def _renew(self) -> None:
        name = self.handle.name
        siblings = _renewed.setdefault(self.engine, weakref.WeakSet())
        for sibling in siblings:
            with contextlib.suppress(ClosedError):
                handle, engine = sibling.handle.share(name=name), sibling.engine
                break
        else:
            engine = self.engine.successor()
            handle = _guard(engine, name, self.after_fork, None)
        self.engine = engine
        self.handle = handle
        siblings.add(self)


def _guard(
    engine: StockEngine, name: str, after_fork: AfterFork, owner: Any
) -> Handle[StockEngine]:
    return Handle(
        engine,
        StockEngine.destroy,
        name=name,
        owner=owner,
        cancel=StockEngine.cancel,
        destroy_on="off-loop",
        after_fork="reuse" if after_fork == "reuse" else "invalidate",
        warn=False,
    )
