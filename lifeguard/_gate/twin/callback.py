"""What a function pointer calls, and the guarded calls that raise its errors."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, final

from ..._platform.interrupts import always
from ..._platform.stdlib import unbroken_entry
from ..terms import CALLBACK
from .objects import admit
from .records import current_holder
from .transition import core

# For each thread or greenlet that is in a guarded call, the errors for the innermost one.
_caught: dict[object, list[BaseException]] = {}


def catching(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function, and then raise an error that was added to `caught_here()` meanwhile."""
    me = current_holder().stack
    outer = _caught.get(me)
    caught: list[BaseException] = []

    def call() -> Any:
        _caught[me] = caught
        return function(*args, **kwargs)

    def leave() -> None:
        nonlocal args, kwargs
        args, kwargs = (), {}  # a traceback must not keep a value alive past its destructor
        if outer is None:
            _caught.pop(me, None)
        else:
            _caught[me] = outer

    try:
        result = always(call, leave)
    except BaseException as error:
        if not caught:
            raise
        caught[:] = [core.policy.error_to_raise(caught, error)]
    else:
        if not caught:
            return result
        caught[:] = [core.policy.error_to_raise(caught, None)]
    raise caught.pop()  # from no variable, or its traceback would keep it in a cycle


def caught_here() -> list[BaseException] | None:
    """The errors for the innermost `catching` of this thread or greenlet. None outside one."""
    return _caught.get(current_holder().stack)


@final
@dataclass(slots=True, eq=False)
class Callback:
    """Calls a function under a pin. C cannot take an exception, so a failure gives `fallback`."""

    _node: Any
    _pin: Callable[[], Any]  # asked when the node refuses: gives another pin, or None
    _function: Callable[..., Any] | None
    _instance: Callable[[], Any] | None  # a weak reference to the function's first argument
    _report: Callable[[BaseException | None], object]  # given None if the instance is gone
    _fallback: Any
    _usual: type | None  # a result of this type needs no check
    _check: Callable[[Any], object] | None  # raises for a bad result; None if C takes no result

    @unbroken_entry
    def __call__(self, /, *args: Any, finalizing: Callable[[], bool] = sys.is_finalizing) -> Any:
        try:
            if finalizing():  # modules are being emptied, this one too
                return self._fallback
            if (pin := admit(self._node, CALLBACK) or self._pin()) is not None:
                with pin:
                    return self._run(args)
        except BaseException as error:
            self._report(error)
        return self._fallback

    def _run(self, args: tuple[Any, ...]) -> Any:
        """The instance may die here, even in a traceback. The pin then puts its destructor off."""
        try:
            first = () if self._instance is None else (self._instance(),)
            if (function := self._function) is None:
                return self._fallback
            if first and first[0] is None:
                self._report(None)
                return self._fallback
            result = function(*first, *args)
            if type(result) is not self._usual:
                if self._check is None:
                    return self._fallback
                self._check(result)
            return result
        except BaseException as error:
            self._report(error)
            return self._fallback

    def retire(self) -> None:
        """Let go of the function."""
        self._function = None
