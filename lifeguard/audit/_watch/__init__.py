"""Watching the process itself, for leaks in code that knows nothing of lifeguard.

`watch.py` drives the kinds, each of which is one module behind the interface in `kind.py`. What the
process has is asked of the operating system, so that C code is seen too. Where it came from is
noted by hooks (`births.py`). `kept.py` and `holders.py` tell a leak from what is rightly kept.
"""
