"""Calls that can be stopped, and the deadline of a whole request."""

__all__: list[str] = []
