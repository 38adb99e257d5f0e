"""What the author of a binding needs beyond a handle."""
