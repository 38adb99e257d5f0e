"""Unloading a shared library once that is safe, and telling whether it is mapped."""

from .mappings import File, file_of, is_mapped
from .unloader import Unloader

__all__ = ["File", "Unloader", "file_of", "is_mapped"]
