"""Making one stock session from a recipe, and checking that it is the session that was meant."""

import contextlib
import dataclasses
import logging
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import onnxruntime

from lifeguard import CallCancelledError, ForkedError, exiting
from lifeguard._loading.errors import empty_frames
from lifeguard._loading.heap import Footprint

from .._model import damage, identity
from .._model.private import ExternalData
from . import natives, providers
from .options import (
    CAN_LEND_FILES,
    COMPILE,
    DATA_FOLDER,
    cancel_load,
    forward_cancellation,
    lend_files,
)
from .recipe import Recipe

Stock: Any = onnxruntime.InferenceSession
stock_init = Stock.__init__  # these two are as they are before install()
stock_set_providers = Stock.set_providers

# Gives the object on which the stock code loads, and leaves it a plain stock session.
Blank: TypeAlias = Callable[[], AbstractContextManager[Any]]

# Loads on that object, given the options, and the path of a private copy if there is one.
_Make: TypeAlias = Callable[[Any, Any, str | None], None]

_HAS_DATA_FOLDER = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 21)

_log = logging.getLogger("lifeguard")


def blank_stock() -> AbstractContextManager[Any]:
    return contextlib.nullcontext(object.__new__(Stock))


class Loaded(NamedTuple):
    stock: Any
    recipe: Recipe


class Loader:
    """One load. Its three ways to load run on the load's thread, and `cancel` on any."""

    def __init__(
        self, name: str, recipe: Recipe, blank: Blank, fallback: bool | None, forked: bool
    ) -> None:
        self._name, self._recipe, self._blank = name, recipe, blank
        self._fallback, self._forked = fallback, forked
        self._options: Callable[[], Any] = lambda: None
        self._cancelled = self._lent_files = False

    def first(self, model: Any, options: Any) -> Loaded:
        """Load from the constructor's own path, so that every error is the stock one."""
        return self._load(partial(self._construct, model), options)

    def again(self) -> Loaded:
        self._stop_writing()
        return self._load(partial(self._construct, self._recipe.model), None)

    def replacing(self, old: Any) -> Loaded:
        """Load as `set_providers` does, but leave the old session as it is."""
        self._stop_writing()
        return self._load(partial(self._switch, old), None)

    def cancel(self) -> None:
        self._cancelled = True
        # The flag is sticky, and options that could not be copied may serve other sessions.
        if self._recipe.options.original is None or exiting():
            cancel_load(self._options())

    def _stop_writing(self) -> None:
        """The first load has written its files, and another process may have mapped them."""
        options = self._recipe.options
        if options.original is not None and options.writing():
            raise self._refusal(
                f"it would write its {options.writing()[0]} again, and options that were made "
                "before lifeguard.ort was imported cannot be changed"
            )
        self._recipe = dataclasses.replace(self._recipe, options=options.without_writing())

    def _construct(self, model: Any, stock: Any, options: Any, copy: str | None) -> None:
        recipe = self._recipe
        keywords = recipe.keywords
        if recipe.accelerators and self._fallback is False:
            keywords = {**keywords, "enable_fallback": 0}  # so that the provider's error is raised
        source = model if copy is None else copy
        stock_init(stock, source, options, recipe.providers, recipe.provider_options, **keywords)
        if copy is not None and isinstance(model, bytes):
            stock._model_path, stock._model_bytes = None, model
        elif copy is not None:
            stock._model_path = os.fspath(model)

    def _switch(self, old: Any, stock: Any, options: Any, copy: str | None) -> None:
        recipe = self._recipe
        vars(stock).update(vars(old), _sess_options_initial=options, _captured_graph_bindings={})
        if copy is not None or isinstance(recipe.model, str):
            stock._model_path = copy or recipe.model
        stock_set_providers(stock, recipe.providers, recipe.provider_options)
        stock._model_path = old._model_path

    def _load(self, make: _Make, theirs: Any) -> Loaded:
        footprint = Footprint()
        try:
            stock = self._build(make, theirs)
            footprint.settle(self._recipe.size)
        except BaseException as error:
            empty_frames(error)
            footprint.settle(self._recipe.size)
            footprint.give_back()
            if self._cancelled and isinstance(error, Exception):
                raise self._cancellation() from error
            raise
        natives.watch(stock._sess, footprint)
        if self._cancelled:  # it arrived all the same, and a close may be waiting for this lease
            natives.free(stock, wait=True)
            raise self._cancellation()
        in_use = providers.accelerators(stock._providers)
        return Loaded(stock, dataclasses.replace(self._recipe, accelerators=in_use))

    def _build(self, make: _Make, theirs: Any) -> Any:
        providers.check_not_overwritten(self._recipe.providers)
        with self._same_files(), self._blank() as stock:
            model, noted = self._recipe.model, self._recipe.options
            try:
                with self._own_data() as (options, copy):
                    self._check_threads(options)
                    with contextlib.suppress(TypeError):  # the stock constructor will refuse them
                        self._options = weakref.ref(options)
                    forward_cancellation(theirs, options)
                    make(stock, options, copy)
            except Exception as error:
                if isinstance(model, str | bytes) and not self._cancelled:
                    is_supplied = noted.external_data() or noted.entry(DATA_FOLDER)
                    damage.explain(error, model, data_is_beside=not is_supplied)
                raise
        if self._lent_files:  # those options point to buffers that have gone
            stock._sess_options_initial = noted.build()
        self._check_accelerators(stock._providers)
        return stock

    @contextlib.contextmanager
    def _own_data(self) -> Iterator[tuple[Any, str | None]]:
        """Give the options, and perhaps a path, that load external data without its files."""
        recipe, noted = self._recipe, self._recipe.options
        folder = noted.entry(DATA_FOLDER)
        data = ExternalData(recipe.model, folder) if recipe.has_other_files else None
        if data is None or not data.locations:
            yield noted.build(), None
        elif (
            CAN_LEND_FILES
            and data.is_in_main_graph
            and data.is_complete
            and noted.original is None
            and not noted.external_data()
            and not noted.writing()  # a saved model would get the weights, and might pass 2 GB
        ):
            with data.in_memory() as buffers:
                options = noted.build()
                lend_files(options, data.locations, buffers)
                yield options, None
            self._lent_files = True
        elif providers.need_the_path(recipe.providers) or noted.entry(COMPILE) == "1":
            yield noted.build(), None
        else:
            with data.in_a_folder() as copy:
                if folder:
                    noted = noted.with_entry(DATA_FOLDER, os.path.dirname(copy))
                yield noted.build(), copy

    @contextlib.contextmanager
    def _same_files(self) -> Iterator[None]:
        """Note the files at the first load. At a later one, require them to be the same."""
        if (files := self._recipe.files) is None:
            self._recipe = self._recipe.identified()
            may_write_them = self._recipe.options.writing()  # as when it is optimized in place
            with identity.not_overwritten(() if may_write_them else self._recipe.files or ()):
                yield
            return
        before = identity.stamps(files)
        for path, fingerprint in files.items():
            if path not in before and self._forked:  # otherwise ONNX Runtime's own error says it
                raise self._refusal(f"{path!r} has gone since it was loaded")
            if path in before and not fingerprint.matches(path):
                raise self._refusal(f"{path!r} has changed since it was loaded")
        if self._recipe.hash_memory() != self._recipe.memory:
            raise self._refusal("the external initializers in its options have changed")
        self._check_folder()
        yield
        after = identity.stamps(files)
        for path, fingerprint in files.items():
            was, now = before.get(path), after.get(path)
            if now == was:
                continue
            # A new link or mode changes the stamp too, and leaves the file as it was.
            if not (was and now and now.content == was.content and fingerprint.matches(path)):
                raise self._refusal(f"{path!r} changed while it was being read")

    def _check_folder(self) -> None:
        """Some loads of a model from bytes can find external data only in the working directory."""
        recipe = self._recipe
        if isinstance(recipe.model, str) or not recipe.files:
            return
        if recipe.options.original is not None:
            moved = (recipe.identified().files or {}).keys() != recipe.files.keys()
        else:
            moved = not _HAS_DATA_FOLDER and recipe.options.entry(DATA_FOLDER) != os.getcwd()
        if moved:
            raise self._refusal("its external data was found from another working directory")

    def _check_threads(self, options: Any) -> None:
        if self._forked and natives.uses_global_pool(options) and natives.is_parallel(options):
            raise ForkedError(
                f"{self._name!r} cannot reload in this forked process: in ORT_PARALLEL mode it "
                "would wait for the global thread pool, whose threads the fork left behind"
            )

    def _check_accelerators(self, in_use: list[str]) -> None:
        lost = [name for name in self._recipe.accelerators if name not in in_use]
        if not lost:
            return
        problem = f"{self._name!r} was running on {lost[0]}, which did not start as it reloaded"
        if self._forked:
            problem += (
                ' in this forked process (start workers with "spawn", or load after the fork)'
            )
        if self._fallback is False:
            kind = ForkedError if self._forked else RuntimeError
            raise kind(f"{problem}, and fallback is disabled")
        _log.warning("%s; it now runs on %s", problem, ", ".join(in_use))

    def _cancellation(self) -> CallCancelledError:
        return CallCancelledError(f"the load of {self._name!r} was cancelled")

    def _refusal(self, reason: str) -> RuntimeError:
        where = " in this forked process" if self._forked else ""
        return (ForkedError if self._forked else RuntimeError)(
            f"{self._name!r} cannot reload{where}: {reason}. Make a new session, or load it from "
            "bytes."
        )
