"""Starting, waking, interrupting and looking at threads. Nothing here knows of nodes."""
