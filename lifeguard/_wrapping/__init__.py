"""What the author of a binding needs beyond a handle."""

import typing

__all__ = ["proxy"]

if typing.TYPE_CHECKING:
    from .._kinds.proxy import proxy
else:

    def __getattr__(name):
        """`proxy` is built on `Handle`, which imports this package."""
        if name != "proxy":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .._kinds.proxy import proxy

        return proxy
