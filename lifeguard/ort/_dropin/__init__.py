"""InferenceSession: the stock package's session, made safe to close.

session       the class that users see; `install` and `variants` put it under others' sessions
reference     a session's handle on its engine, through shares, forks and pickles
engine        the stock session behind that handle; `descriptions` copies its metadata
calls         the ways to run it; `binding` is its IOBinding
recipe        what it takes to load it again; `options` notes what was put in SessionOptions
"""
