"""Pickled sessions name this module, so it stays."""

from ._dropin.reference import Reference

__all__ = ["Reference"]
