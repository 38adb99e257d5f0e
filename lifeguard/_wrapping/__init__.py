"""What the author of a binding needs beyond a handle."""

__all__: list[str] = []
