"""The value behind a guarded session's handle: a stock session that nothing else refers to.

Python cannot delete the native session; it goes with its last reference. So the engine has to be
the only lasting holder. It gives out copies of the metadata, and empties the frames of the errors
that pass through it. Every method that reaches the stock session is called under a lease.
"""

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from onnxruntime import RunOptions

from lifeguard import ClosedError, ForkedError, Handle, Lock, exiting
from lifeguard._loading.errors import empty_frames
from lifeguard._loading.load import Load

from .._backend.call import DENORMAL_AS_ZERO, LOG_FATAL_ONLY, SHRINK_ARENA
from .._backend.runner import Engine
from . import descriptions, natives, providers
from .calls import StockCall
from .loading import Blank, Loaded, Loader, blank_stock
from .recipe import Recipe
from .run_options import OwnOptions

T = TypeVar("T")

_FLOAT = 1  # in ONNX's numbering of types


class StockEngine(Engine):
    def __init__(self, name: str, recipe: Recipe | None, blank: Blank = blank_stock) -> None:
        super().__init__(name, StockCall, None)
        self.flushes_denormals = bool(recipe and recipe.options.entry(DENORMAL_AS_ZERO) == "1")
        self.recipe = recipe  # None if the session cannot be loaded again
        self.no_recipe = "it is from a model package"  # and then why
        self.blank = blank
        self.metadata: dict[str, Any] | None = None  # a new one for each stock session
        self.fallback: bool | None = None  # None until the first load or the user decides
        self.stock: Any = None
        self.echoed: frozenset[str] = frozenset()  # outputs that are inputs, and share their memory
        self.borrowers: set[StockCall] = set()  # runs under RunOptions that were not copied
        self.shared = False  # whether more than one session has ever had this engine
        self._refusal: Callable[[], Exception] | None = None  # why `stock` must not be loaded
        self._forked = False
        self._replacing = Lock()  # held while `stock`, and what describes it, is being replaced
        self._load: Load[Loaded] | None = None  # the one in flight, or not yet adopted
        self._interrupted = False  # whether its close found calls in flight
        _engines.add(self)

    def apply(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Return `function(stock session, ...)`."""
        try:
            return function(self.loaded(), *args, **kwargs)
        except BaseException as error:
            empty_frames(error)
            raise

    def shrink_arena(self) -> None:
        stock = self.stock
        if stock is not None and _can_shrink(stock):
            options = OwnOptions()
            options.add_run_config_entry(*SHRINK_ARENA)
            options.terminate, options.log_severity_level = True, LOG_FATAL_ONLY
            with contextlib.suppress(Exception):
                stock._sess.run(stock._all_outputs[:1], {}, options)

    def fall_back(self, failed: dict[str, Any] | None, error: BaseException) -> bool:
        """Replace the stock session that `failed` describes. Return whether to try again."""
        with self._replacing:
            if failed is None or self.metadata is not failed:  # another thread has done so
                return True
            if not self.fallback:
                return False
            print(f"EP Error: {error!s} using {failed['_providers']}")
            print(f"Falling back to {failed['_fallback_providers']} and retrying.")
            self.set_providers(failed["_fallback_providers"], None)
            self.fallback = False
            return True

    def load(self, handle: Handle[Any], model: Any, options: Any) -> None:
        """Make the first load. Its lease on `handle` lasts even if the caller is let go."""
        loader = self._loader(self.recipe)
        self._finish(Load(self.name, partial(loader.first, model, options), loader.cancel, handle))

    def loaded(self) -> Any:
        """Return the stock session, which a copy or a forked child loads on first use.

        That load goes on when its caller is stopped. Otherwise requests whose time limit is shorter
        than the load would each start it again, and none would ever be served.
        """
        while (stock := self.stock) is None or self.metadata is None:
            with self._replacing:
                if self.stock is not None:
                    continue
                if self._refusal is not None:
                    raise self._refusal()
                if self._load is None:
                    loader = self._loader(self.recipe)
                    self._load = Load(self.name, loader.again, loader.cancel)
                load = self._load
            load.wait()
            with self._replacing:
                if self._load is load:
                    self._finish(load)
        return stock

    def set_providers(self, names: Any, options: Any) -> None:
        """Replace the stock session. Runs in flight finish on the old one, which goes with them."""
        with self._replacing:
            if self.metadata is not None and self.metadata.get("_from_model_package"):
                self.loaded().set_providers(names, options)  # which refuses
            if self._load is not None:  # a first use has begun it, and may be waiting for it
                self.loaded()
            loader = self._loader(self.recipe and _on_providers(self.recipe, names, options))
            build: Callable[[], Loaded] = loader.again
            if self.stock is not None:
                build = partial(loader.replacing, self.stock)
            self._finish(Load(self.name, build, loader.cancel))
            self._refusal = None

    def _loader(self, recipe: Recipe | None) -> Loader:
        if recipe is None:
            kind = ForkedError if self._forked else RuntimeError
            raise kind(f"{self.name!r} cannot be loaded again: {self.no_recipe}")
        return Loader(self.name, recipe, self.blank, self.fallback, self._forked)

    def _finish(self, load: Load[Loaded]) -> None:
        self._load = load
        try:
            stock, self.recipe = load.result()
        finally:
            self._load = None
        self.adopt(stock)

    def adopt(self, stock: Any) -> None:
        metadata = descriptions.read(stock)
        if self.recipe is not None:
            self.recipe.options.vouch_for(stock.get_session_options())
        if self.fallback is None:
            self.fallback = stock._enable_fallback
        stock._enable_fallback = False  # the stock fallback is not safe under concurrent runs
        # Stock reads these names on every run, which is slow through the native objects.
        stock._inputs_meta = metadata["_inputs_meta"]
        stock._outputs_meta = metadata["_outputs_meta"]
        stock._all_outputs = [each.name for each in stock._outputs_meta]
        is_checked_further = providers.accelerators(stock._providers)
        inputs = dict.fromkeys(each.name for each in stock._inputs_meta)
        stock._usual_feed = None if is_checked_further else inputs.keys()
        fed = {each.name for each in stock._inputs_meta + metadata["_overridable_initializers"]}
        self.echoed = frozenset(fed.intersection(stock._all_outputs))
        if _can_shrink(stock) and hasattr(stock, "create_ortvalue_from_shape_and_type"):
            stock.create_ortvalue_from_shape_and_type([1], _FLOAT, "cpu")  # see SHRINK_ARENA
        # In this order, a run that has read the new metadata also gets the new session.
        self.stock = stock
        self.metadata = metadata

    def unload(self) -> None:
        """Let go of the stock session until `set_providers`. Runs in flight finish on it."""
        message = f"{self.name!r} was freed through its _sess; set_providers() loads it again"
        self._refusal = partial(ClosedError, message)
        self.stock = None

    def drop_bytes(self) -> None:
        if self.recipe is not None and isinstance(self.recipe.model, bytes) and self.stock:
            # The stock session still has its options, and so what those point to.
            self.recipe, self.no_recipe = None, "its _model_bytes were dropped"
            self.stock._model_bytes = None

    def successor(self) -> "StockEngine":
        """Make the engine that takes this one's place in a forked child. It loads on first use."""
        engine = StockEngine(self.name, self.recipe, self.blank)
        engine.metadata, engine.fallback = self.metadata, self.fallback
        engine.no_recipe, engine.shared, engine._forked = self.no_recipe, self.shared, True
        if self.recipe is None:  # the parent's copy is all there is
            engine.stock, engine._refusal = self.stock, self._refusal
            engine.echoed, engine.flushes_denormals = self.echoed, self.flushes_denormals
        return engine

    def after_fork(self) -> None:
        self._forked, self._load = True, None
        if self.stock is not None and (reason := natives.unusable_after_fork(self.stock)):
            self._refusal = partial(
                ForkedError,
                f"{self.name!r} cannot run the parent's copy in this forked process: {reason}. "
                'Use after_fork="reload", or load it after the fork.',
            )
            self.stock = None

    def cancel(self) -> None:
        """Stop what no lease's own hook can. Close repeats this until the calls have drained.

        The flag is sticky, and RunOptions that could not be copied may serve other sessions. So
        those are touched only at exit, when everything has to stop.
        """
        self._interrupted = True
        if exiting():
            for call in self.borrowers.copy():
                if isinstance(options := call.run_options, RunOptions):
                    options.terminate = True
        if (load := self._load) is not None:
            load.cancel()

    def destroy(self) -> None:
        if (load := self._load) is not None:
            load.cancel()
        stock, self.stock = self.stock, None
        self.recipe = self._load = load = None
        self.overriders.clear()
        if stock is not None:
            # Trimming takes as long as all the rest, and a close that stops runs is in a hurry.
            natives.free(stock, wait=not self._interrupted)


def _can_shrink(stock: Any) -> bool:
    """It takes a run. An accelerator may count runs or capture one, and a profile would show it."""
    options = stock._sess_options
    is_watched = options.enable_profiling or providers.accelerators(stock._providers)
    return bool(options.enable_cpu_mem_arena and not is_watched)


def _on_providers(recipe: Recipe, names: Any, options: Any) -> Recipe:
    wanted = providers.names(names)
    return dataclasses.replace(
        recipe,
        providers=providers.snapshot(names),
        provider_options=providers.snapshot(options),
        accelerators=tuple(name for name in recipe.accelerators if name in wanted),
    )


_engines: weakref.WeakSet[StockEngine] = weakref.WeakSet()


def _after_fork() -> None:
    for engine in list(_engines):
        engine.after_fork()


if hasattr(os, "register_at_fork"):  # after the hook in natives.py, which keeps what this drops
    os.register_at_fork(after_in_child=_after_fork)
