"""Pickles of the sessions that install() guarded name this module, so it stays."""

from ._dropin.variants import variant

__all__ = ["variant"]
