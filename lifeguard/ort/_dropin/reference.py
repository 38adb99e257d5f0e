"""One session's handle on its engine, which a forked child replaces with a handle of its own."""

import contextlib
import pickle
import weakref
from typing import Any, Literal, Self, TypeAlias

from lifeguard import ClosedError, Handle, Lock

from .._backend import runner
from .engine import StockEngine
from .loading import blank_stock
from .recipe import Recipe

AfterFork: TypeAlias = Literal["reload", "reuse", "invalidate"]

_renewing = Lock()  # protects _renewed, and the replacement of an inherited handle
# For each inherited engine, the references that have moved on from it. Sessions that shared a model
# in the parent share one in the child.
_renewed: weakref.WeakKeyDictionary[StockEngine, weakref.WeakSet["Reference"]]
_renewed = weakref.WeakKeyDictionary()


class Reference(runner.Reference):
    __module__ = "lifeguard.ort._reference"  # its name in pickles

    engine: StockEngine

    def __init__(self, handle: Handle[StockEngine], engine: StockEngine, after_fork: AfterFork):
        super().__init__(handle, engine)
        self.after_fork = after_fork

    @classmethod
    def open(cls, engine: StockEngine, after_fork: AfterFork, owner: Any = None) -> Self:
        return cls(_guard(engine, engine.name, after_fork, owner), engine, after_fork)

    def share(self, owner: Any, name: str | None) -> Self:
        handle = self.current().share(owner=owner, name=name)
        self.engine.shared = True
        return type(self)(handle, self.engine, self.after_fork)

    def current(self) -> Handle[StockEngine]:
        if self.handle.closed and self.after_fork == "reload":  # as an inherited one is
            with _renewing:
                if self.handle.forked:
                    self._renew()
        return self.handle

    def free(self) -> None:
        """Do what dropping a stock session's `_sess` does, but take nothing from its shares."""
        handle = self.current()
        if self.engine.shared:
            handle.close(cancel=False, wait=False)
        else:
            self.engine.unload()

    def _recipe(self, action: str) -> Recipe:
        handle = self.current()
        recipe = self.engine.recipe
        if handle.closed:
            raise ClosedError(f"cannot {action} {handle.name!r}: it is closed")
        if recipe is None:
            raise pickle.PicklingError(f"cannot {action} {handle.name!r}: {self.engine.no_recipe}")
        return recipe

    def __deepcopy__(self, memo: object) -> Self:
        """Within a process the recipe will do as it is, with its memory and addresses."""
        recipe = self._recipe("copy")
        engine = StockEngine(self.handle.name, recipe, self.engine.blank)
        engine.fallback = self.engine.fallback
        return self.open(engine, self.after_fork)

    def __getstate__(self) -> dict[str, Any]:
        recipe, name = self._recipe("pickle"), self.handle.name
        if self.engine.blank is not blank_stock:
            raise pickle.PicklingError(
                f"cannot pickle {name!r}: its class has its own way to load, so give that class "
                "its own __getstate__ and __setstate__"
            )
        return recipe.dump(name) | {
            "name": name,
            "after_fork": self.after_fork,
            "fallback": self.engine.fallback,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The model loads on first use. A scheduler that only passes the session on need not have
        # it, and a failure reaches the caller instead of killing a pool's worker.
        recipe = Recipe.restore(state)
        engine = StockEngine(state["name"], recipe)
        engine.fallback = state["fallback"]
        self.after_fork = state["after_fork"]
        super().__init__(_guard(engine, engine.name, self.after_fork, None), engine)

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
        super().__init__(handle, engine)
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
