"""The drop-in for onnxruntime.InferenceSession.

It is a subclass, to pass isinstance(), but it holds none of the stock state: that lives in a stock
session inside its engine, which shares have in common and close can let go of. The stock getters
work unchanged on the attributes that are mirrored here. Every other public stock method, even one
that a later onnxruntime adds, is called on the engine's session under a lease.

install() puts this class under other packages' subclasses, whose attributes may have any name. So
the stock methods depend on just one instance attribute, `_reference`. That also does the pickling,
which leaves every pickling hook free for a subclass.
"""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, Self, get_args

from lifeguard._loading.errors import empty_frames

from .._backend.call import Feed, Names, Outputs
from .._backend.runner import Session, perform
from . import descriptions
from .aload import off_the_loop
from .binding import BindingCall
from .calls import CallbackCall, OrtValuesCall, VectorCall
from .engine import StockEngine
from .loading import Blank, Stock, blank_stock
from .recipe import Recipe
from .reference import AfterFork, Reference

DEFAULT_NAME = "InferenceSession"


class InferenceSession(Session, Stock):  # type: ignore[misc]
    """An onnxruntime.InferenceSession that can be closed, cancelled and given deadlines.

    It takes the stock arguments, and:

    - `owner`: a handle whose close also closes this session;
    - `name`: for errors and audits; by default, the model file's name;
    - `after_fork`: what a forked child does. "reload" loads the model again on first use, "reuse"
      runs the parent's copy, and "invalidate" raises ForkedError.
    """

    __module__ = "lifeguard.ort"
    _reference: Reference
    _blank: Blank  # install() sets this for the constructor, if a subclass has its own way to load

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        owner: Any = None,
        name: str | None = None,
        after_fork: AfterFork = "reload",
        **kwargs: Any,
    ) -> None:
        if after_fork not in get_args(AfterFork):
            raise ValueError(f"after_fork must be one of {get_args(AfterFork)}, not {after_fork!r}")
        recipe = Recipe.note(path_or_bytes, sess_options, providers, provider_options, kwargs)
        if name is None:
            name = os.path.basename(recipe.model) if isinstance(recipe.model, str) else DEFAULT_NAME
        blank = self.__dict__.pop("_blank", blank_stock)
        reference = Reference.open(StockEngine(name, recipe, blank), after_fork, owner)
        try:
            with reference.handle.lease() as engine:
                engine.load(reference.handle, path_or_bytes, sess_options)
        except BaseException as error:
            empty_frames(error)
            del path_or_bytes, sess_options, recipe  # the error keeps this frame
            reference.handle.close(wait=False)  # a load that was stopped may not have ended
            raise
        _forget_overrides(self)
        self._reference = reference

    @classmethod
    async def aload(cls, *args: Any, **kwargs: Any) -> Self:
        """Make a session off the event loop. It takes the arguments of the constructor.

        Cancelling the task stops the load, and a session that arrives all the same is closed.
        """
        try:
            return await off_the_loop(functools.partial(cls, *args, **kwargs))
        finally:
            del args, kwargs  # an error keeps this frame

    def run_async(
        self,
        output_names: Names,
        input_feed: Feed,
        callback: Callable[[Outputs, Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, and there call `callback(outputs, user_data, error message)`."""
        if not callable(callback):
            raise TypeError(f"callback must be callable, not {callback!r}")
        self._validate_input(list(input_feed.keys()))
        call = CallbackCall(output_names, input_feed, run_options, callback, user_data)
        call.start(self._reference.current())

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Feed, run_options: Any = None
    ) -> Any:
        return perform(self, OrtValuesCall(output_names, input_dict_ort_values, run_options))

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        perform(self, BindingCall(iobinding, run_options))

    def run_with_ortvaluevector(
        self,
        run_options: Any,
        feed_names: Sequence[str],
        feeds: Any,
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: Sequence[Any],
    ) -> None:
        arguments = feed_names, feeds, fetch_names, fetches, fetch_devices
        perform(self, VectorCall(run_options, *arguments))

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Load the model again with these providers, for this session and its shares.

        Runs in flight finish on the old providers. If the load fails, those stay in use.
        """
        with self._reference.current().lease() as engine:
            engine.set_providers(providers, provider_options)
        _forget_overrides(self)

    def _reset_session(self, providers: Any, provider_options: Any, *_: Any) -> None:
        """Where the stock `set_providers` leads, and what packages call to reload a session."""
        InferenceSession.set_providers(self, providers, provider_options)

    _create_inference_session = _reset_session

    if hasattr(Stock, "get_provider_graph_assignment_info"):

        def get_provider_graph_assignment_info(self) -> Sequence[Any]:
            with self._reference.current().lease() as engine:
                return engine.apply(descriptions.read_assignments)

    @property
    def _enable_fallback(self) -> bool | None:
        return _described(self._reference).fallback

    @_enable_fallback.setter
    def _enable_fallback(self, enabled: bool) -> None:
        if "_reference" in vars(self):  # the constructor would overwrite an earlier value
            self._reference.engine.fallback = enabled


def _described(reference: Reference) -> StockEngine:
    """Return the engine, once it has metadata. Only an unpickled one has to load for that."""
    if reference.engine.metadata is None:
        with reference.current().lease() as engine:
            engine.loaded()
    return reference.engine


class _Mirror:
    """A computed attribute that an instance may override by assigning to it.

    Packages free a stock session's memory by deleting attributes or setting them to None. Both
    leave None here, and call `free`.
    """

    def __init__(
        self,
        name: str,
        read: Callable[[InferenceSession], Any],
        free: Callable[[Reference], None] | None = None,
    ) -> None:
        self._name, self._read, self._free = name, read, free

    def __get__(self, session: InferenceSession | None, cls: type | None = None) -> Any:
        if session is None:
            return self
        own = vars(session)
        return own[self._name] if self._name in own else self._read(session)

    def __set__(self, session: InferenceSession, value: Any) -> None:
        session.__dict__[self._name] = value
        if value is None and self._free is not None and "_reference" in vars(session):
            self._free(session._reference)

    def __delete__(self, session: InferenceSession) -> None:
        if session.__dict__.pop(self._name, None) is None:  # otherwise it only ends an override
            self.__set__(session, None)


def _forget_overrides(session: InferenceSession) -> None:
    """A stock load assigns all of these."""
    for name in (*descriptions.ATTRIBUTES, *_LEASED_ATTRIBUTES):
        session.__dict__.pop(name, None)


def _read_metadata(name: str, session: InferenceSession) -> Any:
    try:
        return (_described(session._reference).metadata or {})[name]
    except KeyError:
        raise AttributeError(name) from None


def _read_leased(name: str, session: InferenceSession) -> Any:
    with session._reference.current().lease() as engine:
        return engine.apply(getattr, name)


def _guard(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(self: InferenceSession, /, *args: Any, **kwargs: Any) -> Any:
        with self._reference.current().lease() as engine:
            return engine.apply(method, *args, **kwargs)

    return guarded


_LEASED_ATTRIBUTES: dict[str, Callable[[Reference], None] | None] = {
    "_model_bytes": lambda reference: reference.engine.drop_bytes(),
    "_sess": Reference.free,
    "_sess_options_initial": None,
}
_INHERITED_METHODS = {
    "disable_fallback",
    "enable_fallback",
    "get_input_epdevices",
    "get_input_memory_infos",
    "get_inputs",
    "get_modelmeta",
    "get_output_memory_infos",
    "get_outputs",
    "get_overridable_initializers",
    "get_provider_options",
    "get_providers",
    "get_session_options",
    "io_binding",
}


def _mirror_stock() -> None:
    for name in descriptions.ATTRIBUTES:
        setattr(InferenceSession, name, _Mirror(name, functools.partial(_read_metadata, name)))
    for name, free in _LEASED_ATTRIBUTES.items():
        setattr(InferenceSession, name, _Mirror(name, functools.partial(_read_leased, name), free))
    for name in "closed", "handle":  # not properties, which a subclass could not assign to
        setattr(InferenceSession, name, _Mirror(name, getattr(InferenceSession, name).fget))
    for name, method in inspect.getmembers(Stock, inspect.isfunction):
        replaced = getattr(InferenceSession, name) is not method
        if not (replaced or name.startswith("_") or name in _INHERITED_METHODS):
            setattr(InferenceSession, name, _guard(method))


_mirror_stock()
