"""What a link and a keeper need of the operating system. Both versions have these names:

    Bell      a flag that two processes share. Looking at it does not clear it.
    Watch     sleeps until a bell is rung or a process has ended
    Memory    shared, growing, and without a name
    Process   a worker and all that it starts, which die with their owner

A child inherits a Bell or a Memory as its `numbers`, and makes its own object from those.
"""

import sys

if sys.platform == "win32":
    from .windows import Bell, Memory, Process, Watch, dump_stack_when_asked
else:
    from .posix import Bell, Memory, Process, Watch, dump_stack_when_asked

__all__ = ["Bell", "Memory", "Process", "Watch", "dump_stack_when_asked"]
