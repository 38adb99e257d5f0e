"""What `ort` and `tf` share: loads that can be stopped, and memory that comes back after them.

Like those two, this uses only lifeguard's public names.
"""
