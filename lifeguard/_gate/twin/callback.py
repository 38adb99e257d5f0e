"""What a function pointer calls."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, final

from ..._platform.stdlib import unbroken_entry
from ..terms import CALLBACK
from .objects import admit


@final
@dataclass(slots=True, eq=False)
class Callback:
    """Calls a function under a pin. C cannot take an exception, so a failed call gives `zero`."""

    _node: Any
    _pin: Callable[[], Any]  # asked when the node refuses: gives another pin, or None
    _function: Callable[..., Any] | None
    _instance: Callable[[], Any] | None  # a weak reference to the function's first argument
    _report: Callable[[BaseException], object]
    _zero: Any
    _usual: type | None  # a result of this type needs no check
    _check: Callable[[Any], object] | None  # raises for a bad result; None if C takes no result

    @unbroken_entry
    def __call__(self, /, *args: Any, finalizing: Callable[[], bool] = sys.is_finalizing) -> Any:
        try:
            if finalizing():  # modules are being emptied, this one too
                return self._zero
            if (pin := admit(self._node, CALLBACK) or self._pin()) is not None:
                with pin:
                    return self._run(args)
        except BaseException as error:
            self._report(error)
        return self._zero

    def _run(self, args: tuple[Any, ...]) -> Any:
        """The instance may die here, even in a traceback. The pin then puts its destructor off."""
        try:
            first = () if self._instance is None else (self._instance(),)
            if (function := self._function) is None or (first and first[0] is None):
                return self._zero
            result = function(*first, *args)
            if type(result) is not self._usual:
                if self._check is None:
                    return self._zero
                self._check(result)
            return result
        except BaseException as error:
            self._report(error)
            return self._zero

    def retire(self) -> None:
        """Let go of the function."""
        self._function = None
